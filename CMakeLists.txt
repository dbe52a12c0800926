cmake_minimum_required(VERSION 3.25)
project(tugline VERSION 0.1.0 LANGUAGES CXX)

option(TUGLINE_DEVELOP "Build the tests, and put the product into python/tugline" OFF)
option(TUGLINE_TESTS "Build the tests" ${TUGLINE_DEVELOP})
option(TUGLINE_STRICT "Fail on warnings" ${TUGLINE_DEVELOP})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

# The layers are shared libraries, so that a node that starts Python holds one copy of each.
add_compile_options(-fno-semantic-interposition)
string(APPEND CMAKE_SHARED_LINKER_FLAGS " -Wl,--no-undefined,-Bsymbolic-functions")

# No path of this machine goes into what is built. Of several that fit, the last counts.
cmake_path(GET TORCH_DIR PARENT_PATH site_packages)
foreach(folder ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR} ${site_packages})
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffile-prefix-map=${folder}/=>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-ffile-prefix-map=${folder}/=>")
endforeach()

add_subdirectory(messages)

# GCC takes a source that `compile_together` includes for a header.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
add_compile_options(-Wall -Wextra $<$<BOOL:${TUGLINE_STRICT}>:-Werror>)
# Otherwise some of torch's headers include every op, which is slow to compile and to lint.
add_compile_definitions(AT_PER_OPERATOR_HEADERS)

# The headers of torch, CAF and protobuf take far longer to compile, and to lint, than our own code.
# So the sources of a target are compiled together: those of a folder, or of a group that it names.
# Each further argument is "PATTERN=GROUP", and the first whose pattern begins a source's path counts.
function(compile_together target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_source_file_property(group ${source} UNITY_GROUP)
    if(group)
      continue()
    endif()
    cmake_path(GET source PARENT_PATH group)
    foreach(rule ${ARGN})
      string(REGEX MATCH "^(.*)=(.*)$" rule ${rule})
      set(named ${CMAKE_MATCH_2})
      if(source MATCHES "^${CMAKE_MATCH_1}")
        set(group ${named})
        break()
      endif()
    endforeach()
    string(MAKE_C_IDENTIFIER "all_${group}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# Dependencies point one way: python -> actors -> runtime -> messages.
add_subdirectory(runtime)
add_subdirectory(actors)
add_subdirectory(python)
add_library(tugline::tugline ALIAS tugline_actors)
add_executable(tugline::node ALIAS tugline-node)

if(TUGLINE_DEVELOP)
  add_subdirectory(tests/hooks)
endif()
if(TUGLINE_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/simulated_gpu)
  add_subdirectory(tests/cuda)
endif()

# Loaded on demand, and built on the runtime.
if(CUDA_MAJOR)
  add_subdirectory(cuda)
endif()

if(SKBUILD)
  include(cmake/InstallWheel.cmake)
else()
  include(cmake/InstallPackage.cmake)
endif()
