# Sets CUDA_MAJOR to the CUDA version that cuda/ is built for, or to 0 if it is left out.
# TORCH_CUDART, TORCH_NCCL and TORCH_NVRTC are then the libraries that torch loads, and the CUDA
# language is enabled.
set(TUGLINE_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO where that is possible")

macro(do_without_cuda reason)
  if(NOT TUGLINE_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "TUGLINE_CUDA is ${TUGLINE_CUDA}, but ${reason}")
  endif()
  message(STATUS "Building without CUDA: ${reason}")
  return()
endmacro()

set(CUDA_MAJOR 0)
if(NOT TUGLINE_CUDA)
  return()
endif()
if(NOT EXISTS ${TORCH_DIR}/lib/libtorch_cuda.so)
  do_without_cuda("the torch in ${TORCH_DIR} has none")
endif()

# The loader knows where pip, conda or a build from source has put them.
execute_process(COMMAND ldd ${TORCH_DIR}/lib/libtorch_cuda.so OUTPUT_VARIABLE loaded ERROR_QUIET)
if(NOT loaded MATCHES "libcudart\\.so\\.([0-9]+) => (/[^\n]*) \\(0x")
  do_without_cuda("torch loads no shared CUDA runtime")
endif()
set(torch_major ${CMAKE_MATCH_1})
cmake_path(SET TORCH_CUDART NORMALIZE "${CMAKE_MATCH_2}")
if(NOT loaded MATCHES "libnccl\\.so\\.2 => (/[^\n]*) \\(0x")
  do_without_cuda("torch loads no shared NCCL")
endif()
cmake_path(SET TORCH_NCCL NORMALIZE "${CMAKE_MATCH_1}")
execute_process(COMMAND ldd ${TORCH_DIR}/lib/libcaffe2_nvrtc.so OUTPUT_VARIABLE loaded ERROR_QUIET)
if(NOT loaded MATCHES "libnvrtc\\.so\\.[0-9]+ => (/[^\n]*) \\(0x")
  do_without_cuda("torch loads no shared NVRTC")
endif()
cmake_path(SET TORCH_NVRTC NORMALIZE "${CMAKE_MATCH_1}")
cmake_path(GET TORCH_NCCL PARENT_PATH nccl_folder)
cmake_path(SET NCCL_INCLUDE_DIR NORMALIZE "${nccl_folder}/../include")
if(NOT EXISTS ${NCCL_INCLUDE_DIR}/nccl.h)
  do_without_cuda("${NCCL_INCLUDE_DIR} has no nccl.h")
endif()

find_program(
  TUGLINE_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda
  PATH_SUFFIXES bin)
if(NOT TUGLINE_NVCC)
  do_without_cuda("nvcc is not on PATH, in CUDA_HOME or in /usr/local/cuda")
endif()
execute_process(COMMAND ${TUGLINE_NVCC} --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(NOT banner MATCHES "release ${torch_major}\\.")
  do_without_cuda("${TUGLINE_NVCC} is not of torch's CUDA ${torch_major}")
endif()
execute_process(
  COMMAND ${TUGLINE_NVCC} -ccbin ${CMAKE_CXX_COMPILER} -E -x cu /dev/null
  RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE complaint)
if(failed)
  do_without_cuda("nvcc does not work with ${CMAKE_CXX_COMPILER}: ${complaint}")
endif()
set(CUDA_MAJOR ${torch_major})

include(${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake)
set(CMAKE_CUDA_COMPILER ${TUGLINE_NVCC})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
enable_language(CUDA)
# The programs link torch's CUDA runtime, and not nvcc's.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
