# Neither form fuses a multiply with an add, so that they round as the CPU path does.
if(CMAKE_CUDA_COMPILER)
  add_library(tugline_cuda_sparse OBJECT kernels.cu)
  target_include_directories(tugline_cuda_sparse PUBLIC ${PROJECT_SOURCE_DIR})
  # These options replace the folder's, which are for the C++ compiler.
  set_target_properties(tugline_cuda_sparse PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    EXPORT_COMPILE_COMMANDS OFF  # clang-tidy cannot read the options of nvcc.
    CUDA_STANDARD 17
    COMPILE_OPTIONS "--fmad=false;-Xcompiler=-Wall,-Wextra")
  if(TUGLINE_STRICT)
    target_compile_options(tugline_cuda_sparse PRIVATE --Werror=all-warnings)
  endif()
endif()

if(TUGLINE_TESTS)
  # For the tests' simulated GPU.
  add_library(sparse_operators_on_host OBJECT operators.cpp)
  target_compile_definitions(sparse_operators_on_host PRIVATE TUGLINE_SPARSE_ON_HOST)
  target_compile_options(sparse_operators_on_host PRIVATE -O1 -ffp-contract=off)
  target_include_directories(sparse_operators_on_host PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(sparse_operators_on_host PRIVATE libtorch)

  add_executable(sparse_kernels_on_host check.cu)
  set_source_files_properties(check.cu PROPERTIES LANGUAGE CXX)
  target_include_directories(sparse_kernels_on_host PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(sparse_kernels_on_host PRIVATE -O1 -ffp-contract=off)
  add_test(NAME sparse_kernels_on_host COMMAND sparse_kernels_on_host)
endif()
