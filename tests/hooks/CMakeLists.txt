pybind11_add_module(tugline_hooks NO_EXTRAS freezing.cpp measuring.cpp module.cpp)
target_link_libraries(tugline_hooks PRIVATE tugline_conversions)
target_compile_options(tugline_hooks PRIVATE -O1)
compile_together(tugline_hooks)
# Both tests and benchmarks import from that folder.
set_target_properties(tugline_hooks PROPERTIES LIBRARY_OUTPUT_DIRECTORY
                                               ${PROJECT_SOURCE_DIR}/benchmarks)
