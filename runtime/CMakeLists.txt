file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(FILTER sources EXCLUDE REGEX "^kernels/cpu/avx")
endif()
add_library(tugline_runtime SHARED ${sources})
# Each has a width of its own.
set_source_files_properties(
  kernels/cpu/avx2.cpp kernels/cpu/avx512.cpp kernels/cpu/kernels.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS "-ffp-contract=fast;-Wno-psabi")
target_include_directories(tugline_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(
  tugline_runtime
  PUBLIC tugline_messages libtorch Boost::headers Threads::Threads
  PRIVATE OpenSSL::SSL spdlog::spdlog ${CMAKE_DL_LIBS})
# Python rounds each step of its arithmetic, and the optimisers must agree with it.
set_source_files_properties(kernels/optimizers.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# So that the loops over a row become vector instructions, and give the same bits on every CPU.
set_source_files_properties(
  sparse/rows.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math;-ffp-contract=off")
# So that its loops become vector instructions.
set_source_files_properties(collective/sum.cpp PROPERTIES COMPILE_OPTIONS -O3)
# So that it rounds as a GPU's kernels do.
set_source_files_properties(ctr/pooling.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# A definition on the command line would take the loader out of its unit.
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/cuda_major.h
     CONTENT "#pragma once\n#define TUGLINE_CUDA_MAJOR @CUDA_MAJOR@\n")
target_include_directories(tugline_runtime SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# spdlog's fmt must not meet torch's.
set_source_files_properties(base/crash_handler.cpp base/flight_recorder.cpp base/log.cpp
                            PROPERTIES UNITY_GROUP log)
compile_together(tugline_runtime "device/loader=base" "device/=rank" "compiler/(cost|partition|planner)/=ir"
                 "program/=graphs")
