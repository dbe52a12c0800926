#include "runtime/graphs/declared_graph.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/error.h"
#include "runtime/schedule/deadlock.h"
#include "runtime/schedule/validation.h"

namespace tugline {
namespace {

using Tasks = std::map<int64_t, const pb::TaskSpec*>;
using Neighbours = google::protobuf::RepeatedPtrField<pb::Neighbour>;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... message) {
  throw Error(pb::Failure::CONFIG, message...);
}

void check_contents(const pb::TaskSpec& spec) {
  const pb::Task& task = spec.task();
  const bool is_cond = task.type() == pb::Task::COND;
  const bool is_idle = is_cond || task.type() == pb::Task::SOURCE || task.type() == pb::Task::SINK;
  if (is_idle && std::ranges::any_of(spec.programs(), &pb::Program::ops_size)) {
    refuse(label(task), " is a ", task_type_name(task.type()),
           ", which runs no ops; give them to a Compute");
  }
  if (is_cond && spec.condition().empty())
    refuse(label(task), " is a Cond, and names no variable to read");
  if (!is_cond && !spec.condition().empty())
    refuse(label(task), " names a condition, and is no Cond");
}

void check_ranks(const pb::CarrierSpec& spec, const Tasks& tasks) {
  std::set<int64_t> mapped;
  for (const pb::TaskRank& entry : spec.task_ranks()) {
    mapped.insert(entry.id());
    const auto task = tasks.find(entry.id());
    if (task == tasks.end()) {
      refuse("task_id_to_rank puts task ", entry.id(), " on rank ", entry.rank(),
             ", and no task node has that id");
    }
    if (task->second->task().rank() == entry.rank()) continue;
    refuse(label(task->second->task()), " has rank ", task->second->task().rank(),
           ", and task_id_to_rank gives it rank ", entry.rank());
  }
  for (const auto& [id, task] : tasks) {
    if (!mapped.empty() && !mapped.contains(id)) {
      refuse(label(task->task()), " has an unknown rank: task_id_to_rank leaves it out");
    }
  }
}

/// The other end's declaration of the edge that `own` declares.
const pb::Neighbour& other_end(const pb::Task& task, const pb::Neighbour& own, bool is_downstream,
                               const Tasks& tasks) {
  const char* side = is_downstream ? "downstream" : "upstream";
  const auto peer = tasks.find(own.id());
  if (peer == tasks.end())
    refuse(label(task), " has the unknown task ", own.id(), " as its ", side);
  const Neighbours& theirs = is_downstream ? peer->second->upstream() : peer->second->downstream();
  const auto found = std::ranges::find(theirs, task.id(), &pb::Neighbour::id);
  if (found != theirs.end()) return *found;
  refuse("a one-sided edge: ", label(task), " has ", label(peer->second->task()), " as its ", side,
         ", which lacks add_", is_downstream ? "upstream" : "downstream", "_task(", task.id(), ")");
}

void add_edges(pb::TaskGraph& graph, const pb::TaskSpec& spec, const Tasks& tasks) {
  for (const pb::Neighbour& own : spec.upstream()) other_end(spec.task(), own, false, tasks);
  for (const pb::Neighbour& own : spec.downstream()) {
    const pb::Neighbour& theirs = other_end(spec.task(), own, true, tasks);
    const std::string edge =
        cat("the edge from ", label(spec.task()), " to ", label(tasks.at(own.id())->task()));
    if (own.credits() != theirs.credits()) {
      refuse(edge, " has a buffer of ", own.credits(), " at one end and ", theirs.credits(),
             " at the other");
    }
    // PaddlePaddle's users give it at the Cond's end alone.
    const pb::Edge::Depend depend = std::max(own.depend(), theirs.depend());
    if (own.depend() != theirs.depend() &&
        std::min(own.depend(), theirs.depend()) != pb::Edge::NORMAL) {
      refuse(edge, " is LOOP at one end and STOP_LOOP at the other");
    }
    add_edge(graph, spec.task().id(), own.id(), own.credits()).set_depend(depend);
  }
}

}  // namespace

pb::TaskGraph declared_graph(const std::vector<pb::CarrierSpec>& specs, int ranks) {
  pb::TaskGraph graph;
  graph.set_micro_steps(specs.at(0).micro_steps());
  Tasks tasks;
  for (int caller = 0; caller < std::ssize(specs); ++caller) {
    if (specs[caller].micro_steps() != graph.micro_steps()) {
      refuse("num_micro_batches is ", graph.micro_steps(), " on rank 0 and ",
             specs[caller].micro_steps(), " on rank ", caller);
    }
    for (const pb::TaskSpec& spec : specs[caller].tasks()) {
      const pb::Task& task = *graph.add_tasks() = spec.task();
      check_contents(spec);
      if (specs.size() > 1 && task.rank() != caller && task.rank() >= 0 && task.rank() < ranks) {
        refuse("rank ", caller, " was given ", label(task), " of rank ", task.rank(),
               "; each rank takes only its own task nodes");
      }
      if (!tasks.emplace(task.id(), &spec).second)
        refuse("two task nodes have the duplicate id ", task.id());
    }
  }
  for (const pb::CarrierSpec& spec : specs) {
    check_ranks(spec, tasks);
    for (const pb::TaskSpec& task : spec.tasks()) add_edges(graph, task, tasks);
  }
  return checked_graph(std::move(graph), ranks);
}

int ranks_named_by(const pb::CarrierSpec& spec) {
  std::set<int> named;
  for (const pb::TaskSpec& task : spec.tasks()) named.insert(task.task().rank());
  // Rank 0 is the caller, with or without tasks.
  int ranks = 1;
  while (named.contains(ranks)) ++ranks;
  return ranks;
}

}  // namespace tugline
