find_package(GTest REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp actors/*.cpp)
add_executable(tugline_tests ${sources})
target_link_libraries(tugline_tests PRIVATE tugline_actors caf GTest::gmock_main)
# Optimising the tests takes far longer than it saves.
target_compile_options(tugline_tests PRIVATE -O0)
include(../fuzz/sources.cmake)
target_sources(tugline_tests PRIVATE ${fuzz_sources})
set_source_files_properties(${fuzz_sources} PROPERTIES UNITY_GROUP all_)
set_source_files_properties(sixteen_lanes.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                                                         COMPILE_OPTIONS "-O1;-Wno-psabi")
# The actors' tests open tensors, and their harness uses CAF, so that is a unit of its own.
compile_together(tugline_tests "actors/stepped_rank=stepped_rank"
                 "(actors/|ir_|passes_|splitting_)=compiler_and_actors")

# Loading libtorch takes longer than most tests, so they share a few processes.
foreach(shard RANGE 3)
  add_test(NAME tugline_tests_${shard} COMMAND tugline_tests --gtest_brief=1)
  set_tests_properties(tugline_tests_${shard} PROPERTIES TIMEOUT 300 ENVIRONMENT
                       "GTEST_TOTAL_SHARDS=4;GTEST_SHARD_INDEX=${shard}")
endforeach()
