# The C++ tests, with the code that they test compiled again under a sanitizer. The rest comes from
# the ordinary build. `./dev asan` and `./dev tsan` build it into build/asan and build/tsan.
cmake_minimum_required(VERSION 3.25)
project(tugline_sanitize LANGUAGES CXX)

set(SANITIZER asan CACHE STRING "asan, which includes UBSan, or tsan")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
cmake_path(GET PROJECT_BINARY_DIR PARENT_PATH main_build)
include(${root}/cmake/Dependencies.cmake)
find_package(GTest REQUIRED)

add_executable(sanitized_tests)
set_target_properties(sanitized_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

# Compiles the files that match the patterns as one unit, less those that an earlier unit has.
function(unit name)
  list(TRANSFORM ARGN PREPEND ${root})
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  get_target_property(taken sanitized_tests SOURCES)
  list(REMOVE_ITEM sources ${taken})
  target_sources(sanitized_tests PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
endfunction()

unit(queues runtime/base/flight_recorder.cpp runtime/collective/bucket.cpp runtime/collective/reducer.cpp
     runtime/collective/thread_group.cpp runtime/serving/call.cpp runtime/serving/scheduler.cpp
     runtime/tensor/bundle.cpp runtime/transport/doorbell.cpp runtime/transport/memory_link.cpp
     runtime/transport/payload_pool.cpp runtime/transport/shm_queue.cpp
     runtime/transport/shared_memory.cpp)
unit(queue_tests tests/cpp/concurrency_test.cpp tests/cpp/memory_link_test.cpp)
if(SANITIZER STREQUAL tsan)
  # TSan ignores the doorbell's fences, which guard no data.
  set(flags -fsanitize=thread $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
else()
  set(flags -fsanitize=address,undefined -fno-sanitize-recover=all)
  unit(tests tests/cpp/*_test.cpp)
  unit(fuzz_targets tests/fuzz/frames.cpp tests/fuzz/mutation.cpp tests/fuzz/bundles.cpp
       tests/fuzz/tensors.cpp tests/fuzz/text.cpp)
  unit(tensors runtime/tensor/*.cpp runtime/collective/channel_group.cpp
       runtime/collective/exchange.cpp runtime/collective/sum.cpp)
  unit(transport runtime/transport/*.cpp)
  unit(schedule runtime/schedule/*.cpp runtime/rank/membership.cpp runtime/rank/rank_assignment.cpp)
  unit(planning runtime/compiler/partition/placement.cpp runtime/compiler/cost/cost.cpp
       runtime/compiler/partition/partition.cpp)
  unit(passes runtime/compiler/passes/*.cpp)
  foreach(source runtime/kernels/cpu/avx2.cpp runtime/kernels/cpu/kernels.cpp tests/cpp/sixteen_lanes.cpp)
    target_sources(sanitized_tests PRIVATE ${root}/${source})
  endforeach()
  unit(programs runtime/ir/*.cpp runtime/exec/op_sequence.cpp runtime/exec/constants.cpp
       runtime/exec/executor.cpp runtime/exec/seeded_random.cpp)
endif()

target_include_directories(sanitized_tests PRIVATE ${root})
target_include_directories(sanitized_tests SYSTEM PRIVATE ${main_build}/generated ${XXHASH_INCLUDE_DIR})
target_link_libraries(
  sanitized_tests
  PRIVATE ${main_build}/runtime/libtugline_runtime.so ${main_build}/messages/libtugline_messages.so
          protobuf::libprotobuf libtorch Boost::headers OpenSSL::SSL GTest::gmock_main)
# NDEBUG as in the libraries that it links.
target_compile_options(sanitized_tests PRIVATE ${flags} -O1 -g1 -DNDEBUG
                       $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_options(sanitized_tests PRIVATE ${flags} -no-pie)
