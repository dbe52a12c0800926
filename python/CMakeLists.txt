# Between Python's objects and our errors, messages and tensors. The tests' extension has a copy too.
add_library(tugline_conversions STATIC bindings/errors.cpp bindings/messages.cpp bindings/tensors.cpp)
target_link_libraries(tugline_conversions PUBLIC tugline_actors pybind11::module
                                                 ${TORCH_DIR}/lib/libtorch_python.so)
set_target_properties(tugline_conversions PROPERTIES CXX_VISIBILITY_PRESET hidden)
compile_together(tugline_conversions)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} bindings/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(errors|messages|tensors).cpp")
pybind11_add_module(_core NO_EXTRAS ${sources})
target_link_libraries(_core PRIVATE tugline_conversions)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
compile_together(_core "bindings/(data|parameter_server|table|trainer)=click_through")

add_custom_target(product DEPENDS _core tugline-node)
if(TUGLINE_DEVELOP)
  file(CONFIGURE OUTPUT ${CMAKE_CURRENT_SOURCE_DIR}/tugline/torch_version.txt CONTENT ${TORCH_VERSION})
  set_target_properties(
    _core tugline-node PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/tugline
                                  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/tugline)
endif()
