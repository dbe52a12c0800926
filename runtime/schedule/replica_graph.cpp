#include "runtime/schedule/replica_graph.h"

#include "runtime/base/text.h"
#include "runtime/rpc/relay.h"
#include "runtime/schedule/pipeline_graph.h"
#include "runtime/schedule/topology.h"

namespace tugline {
namespace {

constexpr int64_t kIdsOfACopy = int64_t{1} << 24;
constexpr int64_t kPassedId = kIdsOfACopy / 2;
constexpr int64_t kFirstReduceId = kPassedId + 1;

pb::Task& add_step_task(pb::TaskGraph& graph, int64_t id, const std::string& name, int rank) {
  pb::Task& task = *graph.add_tasks();
  task.set_id(id);
  task.set_name(name);
  task.set_rank(rank);
  task.set_in_minibatch_scope(true);
  return task;
}

/// Returns one copy, whose `reduce` tasks do not lead to its `commit` yet.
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
  }
  add_step_task(graph, commit, part_name(0, Phase::kCommit), 0);
  return graph;
}

/// Returns the task that fires once all ranks of the subtree have reduced. It adds what that needs.
int64_t add_agreement(pb::TaskGraph& graph, const DeviceMesh& mesh, Subtree ranks) {
  const int rank = ranks.first;
  const DeviceMesh::Coordinate at = mesh.coordinate(rank);
  const int64_t reduce = task_in_copy(reduce_task(at.stage), mesh, at);
  if (rank > 0 && ranks.second == rank + 1) return reduce;
  const int64_t agree = task_in_copy(reduce_task(mesh.stages + at.stage), mesh, at);
  add_edge(graph, reduce, agree, 1);
  for (const Subtree& child : children_of(ranks))
    add_edge(graph, add_agreement(graph, mesh, child), agree, 1);
  add_step_task(graph, agree, rank == 0 ? "agree" : cat("agree/", rank), rank)
      .set_commits(rank == 0);
  return agree;
}

/// Has the `commit` of each of those copies pass the decision on to its children's.
void add_commits(pb::TaskGraph& graph, int64_t decided, Subtree copies) {
  const int64_t commit = task_id(0, Phase::kCommit) + copies.first * kIdsOfACopy;
  add_edge(graph, decided, commit, 1);
  for (const Subtree& child : children_of(copies)) add_commits(graph, commit, child);
}

}  // namespace

int64_t reduce_task(int rank) { return kFirstReduceId + rank; }

bool is_reduce_task(int64_t task) { return task >= kFirstReduceId; }

int64_t task_in_copy(int64_t task, const DeviceMesh& mesh, DeviceMesh::Coordinate at) {
  return task + (at.replica * mesh.tensor + at.tensor) * kIdsOfACopy;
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
  const int64_t agree = add_agreement(graph, mesh, {0, mesh.ranks()});
  add_commits(graph, agree, {0, mesh.replicas * mesh.tensor});
  return graph;
}

}  // namespace tugline
