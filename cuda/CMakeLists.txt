add_library(tugline_cuda_nccl OBJECT nccl/group.cpp)
# The toolkit may have an nccl.h of another version.
target_include_directories(tugline_cuda_nccl SYSTEM PUBLIC ${NCCL_INCLUDE_DIR}
                                                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_include_directories(tugline_cuda_nccl PUBLIC ${PROJECT_SOURCE_DIR})

add_library(tugline_cuda_sparse OBJECT sparse/kernels.cu)
target_include_directories(tugline_cuda_sparse PUBLIC ${PROJECT_SOURCE_DIR})
# These options replace the folder's, which are for the C++ compiler. Without fused multiply-adds,
# the kernels round as the CPU path does.
set_target_properties(tugline_cuda_sparse PROPERTIES
  EXPORT_COMPILE_COMMANDS OFF  # clang-tidy cannot read the options of nvcc.
  CUDA_STANDARD 17
  COMPILE_OPTIONS "--fmad=false;-Xcompiler=-Wall,-Wextra")
if(TUGLINE_STRICT)
  target_compile_options(tugline_cuda_sparse PRIVATE --Werror=all-warnings)
endif()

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
