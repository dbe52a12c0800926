find_package(GTest REQUIRED)

# The sparse kernels' ops, compiled for the host. Without fused multiply-adds, they round as on a GPU.
add_library(sparse_operators_on_host OBJECT ${PROJECT_SOURCE_DIR}/cuda/sparse/operators.cpp)
target_compile_definitions(sparse_operators_on_host PRIVATE TUGLINE_SPARSE_ON_HOST)
target_compile_options(sparse_operators_on_host PRIVATE -O1 -ffp-contract=off)
target_include_directories(sparse_operators_on_host PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(sparse_operators_on_host PRIVATE libtorch)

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
target_link_libraries(simulated_gpu PRIVATE tugline_runtime sparse_operators_on_host ${CMAKE_DL_LIBS})
target_compile_options(simulated_gpu PRIVATE -O1)
compile_together(simulated_gpu)

# A program of its own, because the simulator cannot be unloaded.
add_executable(simulated_gpu_tests simulated_gpu_test.cpp)
target_link_libraries(simulated_gpu_tests PRIVATE tugline_runtime GTest::gmock_main)
target_compile_options(simulated_gpu_tests PRIVATE -O0)
add_dependencies(simulated_gpu_tests simulated_gpu)
add_test(NAME simulated_gpu_tests COMMAND simulated_gpu_tests)
# Its death tests fork.
set_tests_properties(simulated_gpu_tests PROPERTIES TIMEOUT 180 ENVIRONMENT OMP_NUM_THREADS=1)
