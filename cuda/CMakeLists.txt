if(NOT CUDA_MAJOR)
  # The sparse kernels' tests also run on the host.
  set(CMAKE_CUDA_COMPILER "")
  add_subdirectory(sparse)
  return()
endif()

include(${PROJECT_SOURCE_DIR}/cmake/CudaArchitectures.cmake)
set(CMAKE_CUDA_COMPILER ${TUGLINE_NVCC})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
# Not nvcc's own runtime, but torch's.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)

add_subdirectory(sparse)

include_directories(${PROJECT_SOURCE_DIR})
# The toolkit may have an nccl.h of another version.
include_directories(SYSTEM ${NCCL_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

add_library(tugline_cuda_nccl OBJECT nccl/group.cpp)

add_library(tugline_cuda SHARED elementwise.cpp graph.cpp library.cpp nccl/communicator.cpp
                                sparse/operators.cpp)
target_link_libraries(
  tugline_cuda PRIVATE tugline_cuda_nccl tugline_cuda_sparse tugline_runtime
                       ${TORCH_DIR}/lib/libtorch_cuda.so ${TORCH_DIR}/lib/libc10_cuda.so ${TORCH_NCCL}
                       ${TORCH_CUDART} ${TORCH_NVRTC})
# As in torch, LD_LIBRARY_PATH must not put a toolkit's copies first.
target_link_options(tugline_cuda PRIVATE LINKER:--disable-new-dtags)
set_target_properties(tugline_cuda PROPERTIES UNITY_BUILD ON CUDA_STANDARD 17)
# The loader looks beside libtugline_runtime.so.
set_target_properties(tugline_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/runtime)
add_dependencies(product tugline_cuda)

if(NOT TUGLINE_TESTS)
  return()
endif()

# A program that exits with 77 where it finds no GPU.
function(add_check name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${ARGN} Threads::Threads)
  add_dependencies(gpu_checks ${name})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

add_check(nccl_check nccl/check.cpp tugline_cuda_nccl ${TORCH_NCCL} ${TORCH_CUDART})
# It brings its own NCCL, and needs no GPU.
add_check(nccl_rules_check nccl/rules_check.cpp tugline_cuda_nccl)

# It compiles the kernels once more, so only `gpu_programs` builds it.
add_executable(sparse_check EXCLUDE_FROM_ALL sparse/check.cu)
set_target_properties(sparse_check PROPERTIES EXPORT_COMPILE_COMMANDS OFF CUDA_STANDARD 17
                                              COMPILE_OPTIONS --fmad=false)
target_link_libraries(sparse_check PRIVATE ${TORCH_CUDART})

# All that cuda/check runs or loads, beside the product.
add_custom_target(gpu_programs)
add_dependencies(gpu_programs sparse_check nccl_check tugline_tests simulated_gpu simulated_gpu_tests)
