#include "runtime/serving/graph.h"

#include "runtime/base/text.h"

namespace tugline {

pb::TaskGraph serving_graph(const ServingLayout& layout) {
  // One for the next stage to work on, and one that is ready for it.
  constexpr int kCreditsBetweenStages = 2;
  constexpr int kNoLimit = -1;
  pb::TaskGraph graph;
  graph.set_is_persistent(true);
  graph.set_micro_steps(layout.pp_degree);
  auto add_task = [&](int64_t id, const std::string& name, pb::Task::Type type) {
    pb::Task& task = *graph.add_tasks();
    task.set_id(id);
    task.set_name(name);
    task.set_type(type);
    task.set_rank(is_stage(id) ? static_cast<int>(id) : 0);
    // Rank 0 returns results and starts the next decode steps before it runs its own stage again.
    task.set_priority(is_stage(id) ? 0 : 1);
  };
  auto add_edge = [&](int64_t source, int64_t target, int credits, pb::Edge::Depend depend = {}) {
    pb::Edge& edge = *graph.add_edges();
    edge.set_source(source);
    edge.set_target(target);
    edge.set_credits(credits);
    edge.set_depend(depend);
  };
  add_task(kServingSource, "source", pb::Task::SOURCE);
  add_task(kServingStart, "start", pb::Task::START);
  add_task(kServingCond, "cond", pb::Task::COND);
  add_task(kServingTail, "tail", pb::Task::COMPUTE);
  add_task(kServingSink, "sink", pb::Task::SINK);
  add_edge(kServingSource, kServingStart, kNoLimit);
  add_edge(kServingStart, kServingCond, layout.pp_degree);
  add_edge(kServingTail, kServingCond, kNoLimit, pb::Edge::LOOP);
  add_edge(kServingCond, kServingSink, kNoLimit, pb::Edge::STOP_LOOP);
  const DeviceMesh mesh = layout.mesh();
  for (int rank = 0; rank < mesh.ranks(); ++rank) {
    const auto [replica, stage, tensor] = mesh.coordinate(rank);
    add_task(rank, cat("stage ", stage), pb::Task::COMPUTE);
    stage == 0 ? add_edge(kServingCond, rank, kNoLimit)
               : add_edge(mesh.rank({replica, stage - 1, tensor}), rank, kCreditsBetweenStages);
    if (stage == mesh.stages - 1) add_edge(rank, kServingTail, kNoLimit);
  }
  return graph;
}

}  // namespace tugline
