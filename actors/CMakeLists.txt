add_library(
  tugline_actors SHARED
  carrier.cpp
  compute_loop.cpp
  conductor.cpp
  coordinator.cpp
  dist_model.cpp
  dist_model_config.cpp
  fleet_executor.cpp
  heart.cpp
  interceptor.cpp
  job.cpp
  local_fleet.cpp
  member.cpp
  message_bus.cpp
  muster.cpp
  peer_fleet.cpp
  pipeline.cpp
  post_office.cpp
  serving_rank.cpp
  station.cpp
  system.cpp
  verdicts.cpp)
target_link_libraries(tugline_actors PUBLIC tugline_runtime PRIVATE caf)
# These open tensors, and the rest are actors: torch's headers and CAF's stay apart.
set_source_files_properties(conductor.cpp fleet_executor.cpp local_fleet.cpp peer_fleet.cpp
                            pipeline.cpp dist_model.cpp dist_model_config.cpp serving_rank.cpp
                            verdicts.cpp PROPERTIES UNITY_GROUP callers)
compile_together(tugline_actors)

add_executable(tugline-node node_main.cpp)
target_link_libraries(tugline-node PRIVATE tugline_actors)
