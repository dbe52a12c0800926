# Sets CMAKE_CUDA_ARCHITECTURES, unless the user has, to the defaults that TUGLINE_NVCC knows.
# CMake itself reads CUDAARCHS. The defaults stay out of the cache, so that they follow nvcc.
if("${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}" STREQUAL "")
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
