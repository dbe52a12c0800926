#include "runtime/schedule/validation.h"

#include <boost/algorithm/string/case_conv.hpp>

#include <algorithm>
#include <map>
#include <set>

#include "runtime/base/error.h"

namespace tugline {
namespace {

// The count is limited because each micro-step has a scope, and each firing is simulated.
constexpr int kMaxMicroSteps = 1 << 24;

struct TaskEdges {
  const pb::Task* task = nullptr;
  /// The number of edges of each depend type.
  std::map<pb::Edge::Depend, int> inputs = {};
  std::map<pb::Edge::Depend, int> outputs = {};
  int last_output_credits = 0;
};

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) throw Error(pb::Failure::CONFIG, message...);
}

bool has_intervals(const pb::Task& task) {
  return std::max({task.run_per_steps(), task.reply_up_per_steps(), task.send_down_per_steps()}) >
         1;
}

void validate_task(const pb::Task& task, int ranks) {
  require(task.id() >= 0, label(task), " has a negative id; those are for the Source and the Sink");
  require(task.rank() >= 0 && task.rank() < ranks, label(task), " is on the unknown rank ",
          task.rank(), "; the ranks are 0 to ", ranks - 1);
  require(task.run_at_offset() < std::max(task.run_per_steps(), 1), label(task),
          " has run_at_offset ", task.run_at_offset(), ", which must be below its run_per_steps, ",
          std::max(task.run_per_steps(), 1));
  require(task.type() == pb::Task::AMPLIFIER || !has_intervals(task), label(task), " is a ",
          task_type_name(task.type()), ", and only an Amplifier has run, reply and send intervals");
}

void validate_edge(const pb::Edge& edge, const pb::Task& source, const pb::Task& target) {
  const std::string name = cat("the edge from ", label(source), " to ", label(target));
  require(edge.credits() > 0 || edge.credits() == -1, name, " has a buffer of ", edge.credits(),
          "; it must be at least 1, or -1 for no limit");
  require(source.type() != pb::Task::SINK, name, " leaves a Sink");
  require(target.type() != pb::Task::SOURCE, name, " enters a Source");
  require(edge.depend() != pb::Edge::LOOP || target.type() == pb::Task::COND, name,
          " is a LOOP edge, and must end at a Cond");
  require(edge.depend() != pb::Edge::LOOP || source.type() != pb::Task::COND, name,
          " is a LOOP edge between two Conds; put a Compute between them");
  require(edge.depend() != pb::Edge::STOP_LOOP || source.type() == pb::Task::COND, name,
          " is a STOP_LOOP edge, and must begin at a Cond");
}

void validate_edges_of(TaskEdges& ends, int micro_steps) {
  const pb::Task& task = *ends.task;
  if (task.type() == pb::Task::SINK) {
    require(!ends.inputs.empty(), label(task), " is a Sink with no upstream");
  } else if (task.type() == pb::Task::COND) {
    require(ends.inputs[pb::Edge::LOOP] == 1 && ends.outputs[pb::Edge::NORMAL] > 0 &&
                ends.outputs[pb::Edge::STOP_LOOP] <= 1,
            label(task), " is a Cond, and needs a NORMAL edge into its loop, one LOOP edge back ",
            "from it, and at most one STOP_LOOP edge");
  } else if (task.type() == pb::Task::START) {
    const int downstreams = ends.outputs[pb::Edge::NORMAL];
    const int wave = ends.last_output_credits;
    const int times = task.max_run_times() > 0 ? task.max_run_times() : micro_steps;
    require(downstreams == 1, label(task), " is a Start, and needs exactly one downstream, not ",
            downstreams);
    require(wave > 0 && times % wave == 0, label(task), " is a Start, so the size of its buffer, ",
            wave, ", must divide its max_run_times, ", times);
  }
}

}  // namespace

void validate(const pb::TaskGraph& graph, int ranks) {
  require(graph.micro_steps() >= 1 && graph.micro_steps() <= kMaxMicroSteps,
          "the number of micro-batches must be from 1 to ", kMaxMicroSteps, ", not ",
          graph.micro_steps());
  require(!graph.tasks().empty(), "the graph has no task nodes");
  std::map<int64_t, TaskEdges> ends;
  for (const pb::Task& task : graph.tasks()) {
    validate_task(task, ranks);
    require(ends.emplace(task.id(), TaskEdges{&task}).second,
            "two task nodes have the duplicate id ", task.id());
  }
  std::set<std::pair<int64_t, int64_t>> joined;
  for (const pb::Edge& edge : graph.edges()) {
    for (const int64_t id : {edge.source(), edge.target()}) {
      require(ends.contains(id), "an edge names the unknown task ", id);
    }
    TaskEdges& source = ends[edge.source()];
    TaskEdges& target = ends[edge.target()];
    validate_edge(edge, *source.task, *target.task);
    require(joined.emplace(edge.source(), edge.target()).second, "there are two edges from ",
            label(*source.task), " to ", label(*target.task));
    ++source.outputs[edge.depend()];
    ++target.inputs[edge.depend()];
    source.last_output_credits = edge.credits();
  }
  for (auto& [id, each] : ends) validate_edges_of(each, graph.micro_steps());
}

void validate_loop_bodies(const Topology& topology) {
  for (int i = 0; i < topology.size(); ++i) {
    const pb::Task& task = topology.task(i);
    const auto loop = topology.loop_of(i);
    if (!loop) continue;
    require(!has_intervals(task) && task.type() != pb::Task::START, label(task),
            " counts its firings, and so cannot be in the loop of ", label(topology.task(*loop)),
            ", whose iterations mix micro-steps");
  }
}

pb::Task::Type parse_task_type(const std::string& name) {
  pb::Task::Type type{};
  require(pb::Task::Type_Parse(boost::to_upper_copy(name), &type), "unknown type '", name,
          "'; the types are Compute, Amplifier, Start, Cond, Source and Sink");
  return type;
}

std::string task_type_name(pb::Task::Type type) {
  const std::string& name = pb::Task::Type_Name(type);
  return name.front() + boost::to_lower_copy(name.substr(1));
}

}  // namespace tugline
