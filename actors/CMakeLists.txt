file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(REMOVE_ITEM sources job/node_main.cpp)
add_library(tugline_actors SHARED ${sources})
target_link_libraries(tugline_actors PUBLIC tugline_runtime PRIVATE caf)
# The first open tensors, and the rest are actors: torch's headers and CAF's stay apart.
compile_together(tugline_actors "(api/|job/call_results)=api" ".=actors")

add_executable(tugline-node job/node_main.cpp)
target_link_libraries(tugline-node PRIVATE tugline_actors)
# GCC 12 warns of std::stop_source's own constructor, whenever it chooses not to inline that.
target_compile_options(tugline_actors PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
