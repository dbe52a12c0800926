# Defines tugline::tugline to link, and tugline::node, the program that the other ranks run.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(Protobuf)
find_dependency(Boost 1.81)
include(${CMAKE_CURRENT_LIST_DIR}/tuglineTargets.cmake)
