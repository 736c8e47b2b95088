# meshmul_embed(TARGET files...) puts each file in the target as the C array meshmul_NAME_EXTENSION,
# followed by a zero.
function(meshmul_embed target)
  set(text "")
  foreach(file IN LISTS ARGN)
    get_filename_component(name ${file} NAME)
    string(MAKE_C_IDENTIFIER meshmul_${name} symbol)
    string(APPEND text "asm(R\"(.pushsection .rodata\n.global ${symbol}\n.hidden ${symbol}\n"
           ".balign 64\n${symbol}:\n.incbin \"${file}\"\n.byte 0\n.popsection)\");\n")
  endforeach()
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${target}_files.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "${text}" @ONLY)
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS "${ARGN}"
                                                   SKIP_UNITY_BUILD_INCLUSION ON)
  target_sources(${target} PRIVATE ${source})
endfunction()
