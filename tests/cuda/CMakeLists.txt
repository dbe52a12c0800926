include_directories(${PROJECT_SOURCE_DIR})

add_subdirectory(sparse)
add_custom_target(gpu_checks)
add_dependencies(gpu_checks sparse_kernels_on_host)

if(NOT CUDA_MAJOR)
  return()
endif()

# Adds a program that exits with 77 where it finds no GPU.
function(add_check name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${ARGN} Threads::Threads)
  add_dependencies(gpu_checks ${name})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()

add_check(nccl_check nccl/check.cpp tugline_cuda_nccl ${TORCH_NCCL} ${TORCH_CUDART})
# It has a fake NCCL of its own, and needs no GPU.
add_check(nccl_rules_check nccl/rules_check.cpp tugline_cuda_nccl)

# It compiles the kernels once more, so only `gpu_programs` builds it.
add_executable(sparse_check EXCLUDE_FROM_ALL sparse/check.cu)
set_target_properties(sparse_check PROPERTIES EXPORT_COMPILE_COMMANDS OFF CUDA_STANDARD 17
                                              COMPILE_OPTIONS --fmad=false)
target_link_libraries(sparse_check PRIVATE ${TORCH_CUDART})

# All that `check` runs or loads, beside the product.
add_custom_target(gpu_programs)
add_dependencies(gpu_programs sparse_check nccl_check tugline_tests simulated_gpu simulated_gpu_tests)
