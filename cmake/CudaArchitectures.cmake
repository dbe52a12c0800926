# Sets CMAKE_CUDA_ARCHITECTURES, unless the user has, to the defaults that TUGLINE_NVCC knows.
# The defaults stay out of the cache, so that they follow nvcc.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT "$ENV{CUDAARCHS}" STREQUAL "")
  # CMake itself reads it only in a folder's first configuration.
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "The GPUs to compile for")
elseif("${CMAKE_CUDA_ARCHITECTURES}" STREQUAL "")
  execute_process(COMMAND ${TUGLINE_NVCC} --list-gpu-code OUTPUT_VARIABLE known
                  COMMAND_ERROR_IS_FATAL ANY)
  set(architectures "")
  foreach(architecture 80 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture}-real)
    endif()
  endforeach()
  # The last also goes in as PTX, which the driver compiles for newer GPUs.
  string(REGEX REPLACE "-real$" "" CMAKE_CUDA_ARCHITECTURES "${architectures}")
endif()
