find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(
  tugline_tests
  buffer_pool_test.cpp
  communicator_test.cpp
  concurrency_test.cpp
  cpu_kernels_test.cpp
  cpu_limits_test.cpp
  deadlock_test.cpp
  executor_test.cpp
  firing_test.cpp
  forks_test.cpp
  gpu_test.cpp
  handshake_test.cpp
  launch_order_test.cpp
  memory_link_test.cpp
  bundle_test.cpp
  partition_test.cpp
  ir_test.cpp
  passes_test.cpp
  membership_test.cpp
  schedule_test.cpp
  sixteen_lanes.cpp
  splitting_test.cpp
  tcp_link_test.cpp
  wire_test.cpp)
target_link_libraries(tugline_tests PRIVATE tugline_runtime GTest::gmock_main)
gtest_discover_tests(tugline_tests DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 180)
include(../fuzz/sources.cmake)
target_sources(tugline_tests PRIVATE ${fuzz_sources})
set_source_files_properties(${fuzz_sources} PROPERTIES UNITY_GROUP all_)
set_source_files_properties(sixteen_lanes.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                         COMPILE_OPTIONS "-O1;-Wno-psabi")
# The actors' tests open tensors, and their harness uses CAF, so each is a unit of its own.
target_sources(tugline_tests PRIVATE actors/actors_test.cpp actors/stepped_rank.cpp)
set_source_files_properties(actors/stepped_rank.cpp PROPERTIES UNITY_GROUP stepped_rank)
target_link_libraries(tugline_tests PRIVATE tugline_actors caf)
set_source_files_properties(ir_test.cpp passes_test.cpp splitting_test.cpp PROPERTIES UNITY_GROUP compiler)
compile_together(tugline_tests)
