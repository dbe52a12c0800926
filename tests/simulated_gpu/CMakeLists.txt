add_library(
  simulated_gpu SHARED
  copies.cpp
  counters.cpp
  generator.cpp
  graph.cpp
  host_views.cpp
  kernels.cpp
  library.cpp
  memory.cpp
  nccl.cpp
  peers.cpp
  streams.cpp)
target_link_libraries(simulated_gpu PRIVATE tugline_runtime ${CMAKE_DL_LIBS})
# So that SparseTensorImpl.h does not include every op.
target_compile_definitions(simulated_gpu PRIVATE AT_PER_OPERATOR_HEADERS)
target_compile_options(simulated_gpu PRIVATE -O1)
compile_together(simulated_gpu)
