# The command's three libraries: from the system if it has them, else from pinned downloads. Sets
# MESHMUL_MISSING_PACKAGES to those that could be had neither way.
add_library(meshmul_command_dependencies INTERFACE)
set(MESHMUL_MISSING_PACKAGES "")
option(MESHMUL_DOWNLOAD "Download the command's libraries if they are not installed" ON)

function(meshmul_require package version target url sha256)
  find_package(${package} ${version} CONFIG QUIET)
  if(TARGET ${target})
    target_link_libraries(meshmul_command_dependencies INTERFACE ${target})
    return()
  endif()
  set(folder ${PROJECT_BINARY_DIR}/downloads/${package})
  if(MESHMUL_DOWNLOAD AND NOT EXISTS ${folder})
    message(STATUS "Downloading ${url}")
    file(DOWNLOAD ${url} ${folder}.archive TIMEOUT 120 INACTIVITY_TIMEOUT 15 TLS_VERIFY ON)
    file(SHA256 ${folder}.archive found)
    if(found STREQUAL sha256)
      file(ARCHIVE_EXTRACT INPUT ${folder}.archive DESTINATION ${folder})
    endif()
  endif()
  file(GLOB headers ${folder}/*/include)
  if(headers)
    target_include_directories(meshmul_command_dependencies SYSTEM INTERFACE ${headers})
    target_compile_definitions(meshmul_command_dependencies INTERFACE ${ARGN})
  else()
    set(MESHMUL_MISSING_PACKAGES ${MESHMUL_MISSING_PACKAGES} ${package} PARENT_SCOPE)
  endif()
endfunction()

meshmul_require(CLI11 2.1 CLI11::CLI11
  https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
  f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
meshmul_require(fmt 8 fmt::fmt-header-only
  https://github.com/fmtlib/fmt/archive/refs/tags/10.2.1.tar.gz
  1250e4cc58bf06ee631567523f48848dc4596133e163f02615c97f78bab6c811 FMT_HEADER_ONLY)
meshmul_require(nlohmann_json 3.10 nlohmann_json::nlohmann_json
  https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d)
