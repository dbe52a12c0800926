find_package(Threads REQUIRED)
find_package(Protobuf QUIET)
find_package(Boost 1.81 QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto SSL)
find_package(spdlog QUIET)
# Only its header, which is compiled inline.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
# Debian ships CAF without CMake or pkg-config files.
find_path(CAF_INCLUDE_DIR caf/all.hpp)
find_library(CAF_CORE_LIBRARY caf_core)
find_library(CAF_IO_LIBRARY caf_io)

# All that is missing is named at once.
macro(need name package)
  foreach(found ${ARGN})
    if(NOT ${found})
      list(APPEND missing "${name}")
      list(APPEND missing_packages ${package})
      break()
    endif()
  endforeach()
endmacro()
need("CAF 0.17" libcaf-dev CAF_INCLUDE_DIR CAF_CORE_LIBRARY CAF_IO_LIBRARY)
need(protobuf libprotobuf-dev Protobuf_FOUND)
need(protoc protobuf-compiler Protobuf_PROTOC_EXECUTABLE)
need("Boost 1.81 or later" libboost1.81-dev Boost_FOUND)
need(OpenSSL libssl-dev OpenSSL_FOUND)
need(spdlog libspdlog-dev spdlog_FOUND)
need(xxHash libxxhash-dev XXHASH_INCLUDE_DIR)
need("the headers of Python 3.11 or later" python3-dev Python_FOUND)
if(missing)
  list(JOIN missing ", " missing)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "Building tugline needs ${missing}. On Debian 12:\n"
                      "  apt-get install ${missing_packages}")
endif()

add_library(caf INTERFACE)
target_include_directories(caf SYSTEM INTERFACE ${CAF_INCLUDE_DIR})
target_link_libraries(caf INTERFACE ${CAF_IO_LIBRARY} ${CAF_CORE_LIBRARY} Threads::Threads)

# The expression is about the Python package `package`.
function(ask_python variable package module expression)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import ${module}; print(${expression})"
    OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "Building tugline needs ${package}:\n"
                        "  ${Python_EXECUTABLE} -m pip install ${package}")
  endif()
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()

ask_python(pybind11_DIR pybind11 pybind11 "pybind11.get_cmake_dir()")
find_package(pybind11 CONFIG REQUIRED)

# torch's own CMake package insists on a CUDA toolkit whenever the wheel was built with one.
ask_python(TORCH_DIR torch importlib.util
           "importlib.util.find_spec('torch').submodule_search_locations[0]")
ask_python(TORCH_VERSION torch importlib.metadata
           "importlib.metadata.version('torch').partition('+')[0]")
# pip checks no requirement of a build that is not isolated.
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Building tugline needs torch 2.11 or later, and found ${TORCH_VERSION}:\n"
                      "  ${Python_EXECUTABLE} -m pip install --upgrade torch")
endif()
add_library(libtorch INTERFACE)
# torch bundles its own protobuf and fmt headers: searching its folder last lets ours win.
target_compile_options(libtorch INTERFACE "SHELL:-idirafter \"${TORCH_DIR}/include\"")
target_link_libraries(libtorch INTERFACE ${TORCH_DIR}/lib/libtorch_cpu.so ${TORCH_DIR}/lib/libc10.so)
