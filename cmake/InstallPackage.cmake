# The package that `find_package(tugline)` finds. It uses the libtorch that it was built against.
include(CMakePackageConfigHelpers)

set(libraries tugline_actors tugline_runtime tugline_messages)
set_target_properties(${libraries} PROPERTIES INSTALL_RPATH "$ORIGIN;${TORCH_DIR}/lib")
set_target_properties(tugline-node PROPERTIES INSTALL_RPATH "$ORIGIN/../lib;${TORCH_DIR}/lib"
                                              EXPORT_NAME node)
set_target_properties(tugline_actors PROPERTIES EXPORT_NAME tugline)
target_compile_features(tugline_actors INTERFACE cxx_std_20)
install(TARGETS ${libraries} libtorch tugline-node EXPORT tugline LIBRARY DESTINATION lib
        RUNTIME DESTINATION bin INCLUDES DESTINATION include/tugline)
if(TARGET tugline_cuda)
  set_target_properties(tugline_cuda PROPERTIES INSTALL_RPATH "$ORIGIN;${TORCH_DIR}/lib")
  install(TARGETS tugline_cuda LIBRARY DESTINATION lib)
endif()
install(DIRECTORY actors runtime ${PROJECT_BINARY_DIR}/generated/messages
        DESTINATION include/tugline FILES_MATCHING PATTERN "*.h")

install(EXPORT tugline NAMESPACE tugline:: FILE tuglineTargets.cmake DESTINATION lib/cmake/tugline)
write_basic_package_version_file(tuglineConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/tuglineConfig.cmake ${PROJECT_BINARY_DIR}/tuglineConfigVersion.cmake
        DESTINATION lib/cmake/tugline)
