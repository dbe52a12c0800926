set(click_through bindings/data.cpp bindings/parameter_server_job.cpp bindings/table.cpp bindings/trainer.cpp)
set(serving bindings/export.cpp bindings/freezing.cpp bindings/serving.cpp)
pybind11_add_module(
  _core NO_EXTRAS bindings/batch_cut.cpp bindings/fleet.cpp bindings/measuring.cpp
  bindings/messages.cpp bindings/module.cpp bindings/pipeline.cpp bindings/program.cpp
  bindings/python_kernel.cpp bindings/tensors.cpp ${click_through} ${serving})
target_link_libraries(_core PRIVATE tugline_actors ${TORCH_DIR}/lib/libtorch_python.so)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_source_files_properties(${click_through} PROPERTIES UNITY_GROUP click_through)
set_source_files_properties(${serving} PROPERTIES UNITY_GROUP serving)
compile_together(_core)

add_custom_target(product DEPENDS _core tugline-node)
if(TUGLINE_DEVELOP)
  file(CONFIGURE OUTPUT ${CMAKE_CURRENT_SOURCE_DIR}/tugline/torch_version.txt CONTENT ${TORCH_VERSION})
  set_target_properties(
    _core tugline-node PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/tugline
                                  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/tugline)
endif()
