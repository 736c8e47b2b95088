# meshmul_kernels(FILE flags...) adds one instruction set's file. No other file gets its flags.
# The kernels are unrolled by hand, and -O3 would only make them larger.
macro(meshmul_kernels file)
  list(APPEND kernel_sources backends/cpu/kernels/${file}.cpp)
  set_source_files_properties(backends/cpu/kernels/${file}.cpp PROPERTIES
                              COMPILE_OPTIONS "${ARGN};$<$<CONFIG:Release>:-O2>")
endmacro()

meshmul_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Tuned for any other core, g++ parks pointers in vector registers, at the multiplies' expense.
  set(avx2 -mavx2 -mfma -mf16c -mtune=znver2 -fno-tree-vectorize)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  meshmul_kernels(avx2 ${avx2})
  meshmul_kernels(avx_vnni ${avx2} -mavxvnni)
  meshmul_kernels(avx512 ${avx512})
  meshmul_kernels(avx512_vnni ${avx512} -mavx512vnni)
  meshmul_kernels(avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  meshmul_kernels(neon)
  meshmul_kernels(neon_dot -march=armv8.2-a+dotprod)
endif()

meshmul_layer(base)
meshmul_layer(io USES base)
meshmul_layer(layout USES base)
meshmul_layer(contraction USES layout)
meshmul_layer(device USES contraction)
meshmul_layer(backends/cpu USES device SOURCES ${kernel_sources})
meshmul_layer(backends/reference USES device)
meshmul_layer(measure USES device)
meshmul_layer(conformance USES measure backends/reference)
meshmul_layer(tune USES measure io)
meshmul_layer(sharding USES device)
meshmul_layer(graph USES sharding)
meshmul_layer(compile USES graph tune)
meshmul_layer(runtime USES compile)
meshmul_layer(api USES runtime backends/cpu)
meshmul_layer(bench USES api conformance)
target_compile_definitions(meshmul_api PRIVATE MESHMUL_VERSION="${PROJECT_VERSION}")

set(engine base io layout contraction device backends_cpu backends_reference measure conformance
           tune sharding graph compile runtime api bench)
list(TRANSFORM engine PREPEND meshmul_)
set(MESHMUL_ENGINE_LAYERS ${engine} PARENT_SCOPE)

add_library(meshmul SHARED)
add_library(meshmul::meshmul ALIAS meshmul)
target_link_libraries(meshmul PRIVATE ${engine} Threads::Threads)
target_include_directories(meshmul PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                          $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(meshmul PUBLIC cxx_std_20)
# The pool's threads outlive any dlclose, so the library stays loaded.
target_link_options(meshmul PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)

# The clients see the public headers and `base`, and no more of the engine.
add_library(meshmul_blas SHARED blas/gemm.cpp)
add_library(meshmul::blas ALIAS meshmul_blas)
set_target_properties(meshmul_blas PROPERTIES EXPORT_NAME blas)
target_link_libraries(meshmul_blas PRIVATE meshmul)
target_include_directories(meshmul_blas PRIVATE .)
target_link_options(meshmul_blas PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/blas/exports.map)

if(MESHMUL_BUILD_COMMAND)
  include(${PROJECT_SOURCE_DIR}/cmake/command_dependencies.cmake)
  list(JOIN MESHMUL_MISSING_PACKAGES ", " missing)
  set(MESHMUL_MISSING_PACKAGES "${missing}" PARENT_SCOPE)
  if(missing)
    message(WARNING "The meshmul command is left out: ${missing} could be neither found nor "
            "downloaded. On Debian or Ubuntu: apt install libcli11-dev libfmt-dev nlohmann-json3-dev")
  else()
    meshmul_layer(cli USES io)
    target_link_libraries(meshmul_cli PUBLIC meshmul_command_dependencies)
    # Its speed is the library's, and its templates are slow to optimise.
    target_compile_options(meshmul_cli PRIVATE $<$<CONFIG:Release>:-O1>)
    set_target_properties(meshmul_cli PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    file(GLOB parsing cli/*_command.cpp cli/main.cpp cli/options.cpp cli/rivals.cpp)
    set_source_files_properties(${parsing} PROPERTIES UNITY_GROUP parsing)
    add_executable(meshmul_command)
    set_target_properties(meshmul_command PROPERTIES OUTPUT_NAME meshmul)
    target_link_libraries(meshmul_command PRIVATE meshmul_cli meshmul_io meshmul ${CMAKE_DL_LIBS})
  endif()
endif()
