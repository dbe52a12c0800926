# These also build alone, against an installed tugline:
#   cmake -S examples -B out -DCMAKE_PREFIX_PATH=PREFIX && cmake --build out && ctest --test-dir out
cmake_minimum_required(VERSION 3.25)
project(tugline_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(tugline REQUIRED)
  enable_testing()
endif()

add_executable(count_up task_nodes/count_up.cpp)
target_link_libraries(count_up PRIVATE tugline::tugline)
add_executable(next_tokens serving/next_tokens.cpp)
target_link_libraries(next_tokens PRIVATE tugline::tugline)

add_test(NAME Example.CountUp COMMAND count_up $<TARGET_FILE:tugline::node>)
set_tests_properties(Example.CountUp PROPERTIES TIMEOUT 60 PASS_REGULAR_EXPRESSION "^10 11 12 13\n$")
