add_executable(count_up task_nodes/count_up.cpp)
target_link_libraries(count_up PRIVATE tugline_actors)
add_executable(next_tokens serving/next_tokens.cpp)
target_link_libraries(next_tokens PRIVATE tugline_actors)

add_test(NAME Example.CountUp COMMAND count_up $<TARGET_FILE:tugline-node>)
set_tests_properties(Example.CountUp PROPERTIES TIMEOUT 60 PASS_REGULAR_EXPRESSION "^10 11 12 13\n$")
