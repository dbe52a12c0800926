# The C++ tests, with the code that they test compiled again under a sanitizer. The rest comes from
# the ordinary build. `./dev asan` and `./dev tsan` build it into build/asan and build/tsan.
# The target `sanitized_actor_tests` has only the actors' tests, and is much quicker to build.
cmake_minimum_required(VERSION 3.25)
project(tugline_sanitize LANGUAGES CXX)

set(SANITIZER asan CACHE STRING "asan, which includes UBSan, or tsan")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
cmake_path(GET PROJECT_BINARY_DIR PARENT_PATH main_build)
include(${root}/cmake/Dependencies.cmake)
find_package(GTest REQUIRED)

add_library(actor_units OBJECT)
add_executable(sanitized_tests)
add_executable(sanitized_actor_tests EXCLUDE_FROM_ALL)
set_target_properties(actor_units sanitized_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

# Compiles the files that match the patterns as one unit of `target`, less those that an earlier unit
# has. A pattern that matches nothing is an error, so a moved file cannot go unchecked.
function(unit name)
  foreach(pattern ${ARGN})
    file(GLOB found CONFIGURE_DEPENDS ${root}${pattern})
    if(NOT found)
      message(FATAL_ERROR "No file matches ${pattern}")
    endif()
    list(APPEND sources ${found})
  endforeach()
  list(REMOVE_ITEM sources ${taken})
  set(taken ${taken} ${sources} PARENT_SCOPE)
  target_sources(${target} PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
endfunction()

set(target actor_units)
unit(actors actors/*_shard.cpp actors/*_store.cpp actors/scheduler.cpp actors/worker.cpp
     actors/system/service_host.cpp tests/cpp/actors/stepped_rank.cpp)
unit(services runtime/rpc/*.cpp runtime/sparse/*.cpp runtime/ctr/dense_*.cpp runtime/ctr/pass_cache.cpp
     runtime/ctr/prefetcher.cpp runtime/ctr/worker*.cpp runtime/rank/snapshot_store.cpp
     runtime/serving/b*.cpp runtime/serving/*call*.cpp runtime/serving/remote_requests.cpp runtime/serving/scheduler.cpp)
unit(actor_tests tests/cpp/actors/*_test.cpp)

set(target sanitized_tests)
unit(queues runtime/base/flight_recorder.cpp runtime/collective/bucket.cpp runtime/collective/bucket_queue.cpp
     runtime/collective/collective_thread.cpp runtime/collective/communicator.cpp
     runtime/collective/thread_group.cpp runtime/tensor/bundle.cpp runtime/transport/doorbell.cpp
     runtime/transport/memory_link.cpp runtime/transport/payload_pool.cpp
     runtime/transport/shm_queue.cpp runtime/transport/shared_memory.cpp)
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
  unit(ir runtime/ir/*.cpp runtime/compiler/cost/*.cpp runtime/compiler/partition/*.cpp)
  unit(passes runtime/compiler/passes/*.cpp)
  unit(exec runtime/exec/*.cpp)
  foreach(source runtime/kernels/cpu/avx2.cpp runtime/kernels/cpu/kernels.cpp tests/cpp/sixteen_lanes.cpp)
    target_sources(sanitized_tests PRIVATE ${root}/${source})
  endforeach()
endif()

target_include_directories(actor_units PUBLIC ${root})
target_include_directories(actor_units SYSTEM PUBLIC ${main_build}/generated ${XXHASH_INCLUDE_DIR})
target_link_libraries(
  actor_units
  PUBLIC ${main_build}/runtime/libtugline_runtime.so ${main_build}/messages/libtugline_messages.so
         caf protobuf::libprotobuf libtorch Boost::headers OpenSSL::SSL GTest::gmock_main
         ${CMAKE_DL_LIBS})
# NDEBUG as in the libraries that it links.
target_compile_options(actor_units PUBLIC ${flags} -O1 -g1 -DNDEBUG -DAT_PER_OPERATOR_HEADERS
                       $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_options(actor_units PUBLIC ${flags} -no-pie)
target_link_libraries(sanitized_tests PRIVATE actor_units)
target_link_libraries(sanitized_actor_tests PRIVATE actor_units)
