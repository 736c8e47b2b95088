include(CMakePackageConfigHelpers)

install(TARGETS meshmul meshmul_blas EXPORT meshmul-targets)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/meshmul TYPE INCLUDE)
if(TARGET meshmul_command)
  install(TARGETS meshmul_command)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/meshmul)
install(EXPORT meshmul-targets NAMESPACE meshmul:: FILE meshmul-config.cmake
        DESTINATION ${package_folder})
write_basic_package_version_file(meshmul-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/meshmul-config-version.cmake DESTINATION ${package_folder})
