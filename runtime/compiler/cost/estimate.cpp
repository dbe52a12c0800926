#include "runtime/compiler/cost/estimate.h"

#include <algorithm>
#include <set>

#include "runtime/compiler/cost/memory.h"
#include "runtime/ir/traits.h"
#include "runtime/schedule/simulation.h"

namespace tugline {
namespace {

// The overhead of messages and scheduling, for one firing that has ops.
constexpr double kFiringSeconds = 3e-6;

class Estimator {
 public:
  Estimator(const pb::TaskGraph& graph, int ranks, Processor processor,
            const pb::Optimizer& optimizer)
      : graph_(graph),
        processor_(processor),
        topology_(graph),
        seconds_(graph.tasks_size()),
        memory_(topology_, ranks, processor, optimizer) {
    for (int rank = 0; rank < ranks; ++rank) estimate_.add_ranks();
    *estimate_.mutable_graph() = graph;
  }

  void add(const pb::RankProgram& program) {
    memory_.add(program, graph_.micro_steps());
    for (const pb::Body& body : program.bodies()) {
      const int task = topology_.index_of(body.task());
      if (!body.ops().empty()) {
        seconds_[task] += kFiringSeconds + ops_seconds(body.ops(), program.variables(), processor_);
      }
      add_ops(body, program.variables(), topology_.task(task).rank());
      for (const pb::Channel& channel : body.sends()) {
        add_crossing(task, channel, program.variables());
      }
    }
  }

  pb::CostEstimate finish() && {
    std::set<std::pair<int, int>> fired;
    double busy = 0;
    const double seconds = Simulation(graph_, seconds_).run([&](const Simulation::Event& event) {
      const int rank = topology_.task(event.task).rank();
      pb::CostEstimate::Rank& entry = *estimate_.mutable_ranks(rank);
      entry.set_busy_seconds(entry.busy_seconds() + event.end - event.begin);
      busy += event.end - event.begin;
      if (!event.firing.runs_ops || !fired.emplace(event.task, event.firing.scope).second) return;
      memory_.fire(event.task);
    });
    memory_.fill(estimate_);
    estimate_.set_seconds(seconds);
    if (seconds > 0)
      estimate_.set_bubble(std::max(1 - busy / (seconds * estimate_.ranks_size()), 0.0));
    return std::move(estimate_);
  }

 private:
  void add_ops(const pb::Body& body, const Variables& variables, int rank) {
    pb::CostEstimate::Rank& entry = *estimate_.mutable_ranks(rank);
    entry.set_ops(entry.ops() + body.ops_size());
    std::string first;
    std::string last;
    for (const pb::Op& op : body.ops()) {
      for (const int written : op.writes()) {
        const pb::Variable& sum = variables[written];
        if (sum.kind() == pb::Variable::GRADIENT && counted_.emplace(rank, sum.name()).second)
          entry.set_gradient_bytes(entry.gradient_bytes() + byte_count(sum));
      }
      if (op.role() != pb::FORWARD && op.type() != ir::kHeadLossOp) continue;
      if (!op.module().empty()) last = op.module();
      if (first.empty()) first = last;
      for (const int input : inputs_of(op)) {
        const pb::Variable& state = variables[input];
        if (state.kind() != pb::Variable::STATE || !counted_.emplace(rank, state.name()).second)
          continue;
        entry.set_parameters(entry.parameters() + element_count(state));
        entry.set_parameter_bytes(entry.parameter_bytes() + byte_count(state));
      }
    }
    if (!first.empty()) entry.add_modules(first == last ? first : first + " .. " + last);
  }

  void add_crossing(int task, const pb::Channel& channel, const Variables& variables) {
    const int peer = topology_.index_of(channel.peer());
    pb::CostEstimate::Crossing& crossing = *estimate_.add_crossings();
    auto name_of = [&](int index) {
      const pb::Task& named = topology_.task(index);
      return named.name().empty() ? label(named) : named.name();
    };
    crossing.set_source(name_of(task));
    crossing.set_target(name_of(peer));
    crossing.set_source_rank(topology_.task(task).rank());
    crossing.set_target_rank(topology_.task(peer).rank());
    crossing.set_bytes(message_bytes(channel, variables));
    for (const int end : {task, peer})
      seconds_[end] += crossing_seconds(crossing.bytes(), processor_);
  }

  const pb::TaskGraph& graph_;
  Processor processor_;
  Topology topology_;
  /// It has an entry for each task.
  std::vector<double> seconds_;
  MemoryModel memory_;
  std::set<std::pair<int, std::string>> counted_;
  pb::CostEstimate estimate_;
};

}  // namespace

pb::CostEstimate estimate_cost(const pb::TaskGraph& graph, int ranks,
                               const std::vector<pb::RankProgram>& programs, Processor processor,
                               const pb::Optimizer& optimizer) {
  Estimator estimator(graph, ranks, processor, optimizer);
  for (const pb::RankProgram& program : programs) estimator.add(program);
  return std::move(estimator).finish();
}

}  // namespace tugline
