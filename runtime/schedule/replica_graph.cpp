#include "runtime/schedule/replica_graph.h"

#include "runtime/base/text.h"
#include "runtime/schedule/pipeline_graph.h"
#include "runtime/schedule/topology.h"

namespace tugline {
namespace {

constexpr int64_t kIdsOfACopy = int64_t{1} << 24;
constexpr int64_t kAgreeId = kIdsOfACopy / 2;
constexpr int64_t kPassedId = kAgreeId + 1;
constexpr int64_t kFirstReduceId = kPassedId + 1;

pb::Task& add_step_task(pb::TaskGraph& graph, int64_t id, const std::string& name, int rank) {
  pb::Task& task = *graph.add_tasks();
  task.set_id(id);
  task.set_name(name);
  task.set_rank(rank);
  task.set_in_minibatch_scope(true);
  return task;
}

/// Returns one copy, with edges to and from the `agree` task, which the caller adds.
pb::TaskGraph with_reduction(pb::TaskGraph graph, int ranks) {
  const int64_t commit = task_id(0, Phase::kCommit);
  pb::Task& passed = *std::ranges::find(*graph.mutable_tasks(), commit, &pb::Task::id);
  passed.set_id(kPassedId);
  passed.set_name("passed");
  passed.set_commits(false);
  for (pb::Edge& edge : *graph.mutable_edges()) {
    if (edge.target() == commit) edge.set_target(kPassedId);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    pb::Task& reduce = add_step_task(graph, reduce_task(rank), cat("reduce.", rank), rank);
    reduce.set_reduces(true);
    reduce.set_checks(true);
    add_edge(graph, kPassedId, reduce_task(rank), 1);
    add_edge(graph, reduce_task(rank), kAgreeId, 1);
  }
  add_step_task(graph, commit, part_name(0, Phase::kCommit), 0);
  add_edge(graph, kAgreeId, commit, 1);
  return graph;
}

}  // namespace

int64_t reduce_task(int rank) { return kFirstReduceId + rank; }

bool is_reduce_task(int64_t task) { return task >= kFirstReduceId; }

int64_t task_in_copy(int64_t task, const DeviceMesh& mesh, DeviceMesh::Coordinate at) {
  return task == kAgreeId ? task : task + (at.replica * mesh.tensor + at.tensor) * kIdsOfACopy;
}

pb::TaskGraph replica_graph(const pb::TaskGraph& pipeline, const DeviceMesh& mesh) {
  const pb::TaskGraph one = with_reduction(pipeline, mesh.stages);
  pb::TaskGraph graph;
  graph.set_micro_steps(one.micro_steps());
  for (int copy = 0; copy < mesh.replicas * mesh.tensor; ++copy) {
    const DeviceMesh::Coordinate at{.replica = copy / mesh.tensor, .tensor = copy % mesh.tensor};
    const std::string suffix = cat("/", at.replica, mesh.tensor > 1 ? cat(".", at.tensor) : "");
    for (pb::Task task : one.tasks()) {
      task.set_id(task_in_copy(task.id(), mesh, at));
      task.mutable_name()->append(suffix);
      task.set_rank(mesh.rank({at.replica, task.rank(), at.tensor}));
      *graph.add_tasks() = std::move(task);
    }
    for (const pb::Edge& edge : one.edges()) {
      add_edge(graph, task_in_copy(edge.source(), mesh, at), task_in_copy(edge.target(), mesh, at),
               edge.credits());
    }
  }
  add_step_task(graph, kAgreeId, "agree", 0).set_commits(true);
  return graph;
}

}  // namespace tugline
