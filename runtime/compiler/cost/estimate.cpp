#include "runtime/compiler/cost/estimate.h"

#include <algorithm>
#include <map>
#include <set>

#include "runtime/schedule/simulation.h"

namespace tugline {
namespace {

// The overhead of messages and scheduling, for one firing that has ops.
constexpr double kFiringSeconds = 3e-6;

/// How far a body raises its scope's memory at most, and by how much it has when it ends.
struct Footprint {
  int64_t peak = 0;
  int64_t kept = 0;
};

/// Follows the memory of one frame through its bodies, in their order.
class FrameMemory {
 public:
  explicit FrameMemory(const Variables& variables) : variables_(variables) {}

  Footprint follow(const pb::Body& body) {
    footprint_ = {};
    std::map<int, int> last_uses;
    for (int i = 0; i < body.ops_size(); ++i) {
      for (const int variable : variables_of(body.ops(i))) last_uses[variable] = i;
    }
    for (const pb::Channel& channel : body.sends()) {
      for (const int variable : channel.variables()) last_uses.erase(variable);
    }
    std::map<int, std::vector<int>> frees_after;
    for (const int variable : body.frees()) {
      if (last_uses.contains(variable)) frees_after[last_uses[variable]].push_back(variable);
    }

    for (const pb::Channel& channel : body.receives()) {
      for (const int variable : channel.variables()) hold(variable);
    }
    for (int i = 0; i < body.ops_size(); ++i) {
      for (const int variable : outputs_of(body.ops(i))) hold(variable);
      for (const int variable : frees_after[i]) drop(variable);
    }
    for (const int variable : body.frees()) drop(variable);
    return footprint_;
  }

 private:
  void hold(int variable) {
    const pb::Variable& memory = variables_[variables_[variable].storage()];
    if (memory.kind() != pb::Variable::TEMPORARY) return;
    std::set<int>& views = views_[memory.storage()];
    if (views.empty()) footprint_.kept += byte_count(memory);
    views.insert(variable);
    footprint_.peak = std::max(footprint_.peak, footprint_.kept);
  }

  void drop(int variable) {
    const int storage = variables_[variable].storage();
    if (views_[storage].erase(variable) > 0 && views_[storage].empty()) {
      footprint_.kept -= byte_count(variables_[storage]);
    }
  }

  const Variables& variables_;
  std::map<int, std::set<int>> views_;
  Footprint footprint_;
};

class Estimator {
 public:
  Estimator(const pb::TaskGraph& graph, int ranks, Processor processor)
      : graph_(graph),
        processor_(processor),
        topology_(graph),
        seconds_(graph.tasks_size()),
        footprints_(graph.tasks_size()) {
    for (int rank = 0; rank < ranks; ++rank) estimate_.add_ranks();
    *estimate_.mutable_graph() = graph;
  }

  void add(const pb::RankProgram& program) {
    FrameMemory memory(program.variables());
    for (const pb::Body& body : program.bodies()) {
      const int task = topology_.index_of(body.task());
      footprints_[task] = memory.follow(body);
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
    std::vector<int64_t> held(estimate_.ranks_size());
    std::set<std::pair<int, int>> fired;
    double busy = 0;
    const double seconds = Simulation(graph_, seconds_).run([&](const Simulation::Event& event) {
      const int rank = topology_.task(event.task).rank();
      pb::CostEstimate::Rank& entry = *estimate_.mutable_ranks(rank);
      entry.set_busy_seconds(entry.busy_seconds() + event.end - event.begin);
      busy += event.end - event.begin;
      if (!event.firing.runs_ops || !fired.emplace(event.task, event.firing.scope).second) return;
      const Footprint& footprint = footprints_[event.task];
      entry.set_activation_bytes(std::max(entry.activation_bytes(), held[rank] + footprint.peak));
      held[rank] += footprint.kept;
    });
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
      if (op.role() != pb::FORWARD) continue;
      if (!op.module().empty()) last = op.module();
      if (first.empty()) first = last;
      for (const int input : inputs_of(op)) {
        const pb::Variable& state = variables[input];
        if (!is_persistent(state) || !counted_.emplace(rank, state.name()).second) continue;
        entry.set_parameters(entry.parameters() + element_count(state));
        entry.set_parameter_bytes(entry.parameter_bytes() + byte_count(state));
      }
    }
    if (!first.empty()) entry.add_modules(first == last ? first : first + " .. " + last);
  }

  void add_crossing(int task, const pb::Channel& channel, const Variables& variables) {
    const int peer = topology_.index_of(channel.peer());
    std::map<int, int64_t> by_storage;
    for (const int index : channel.variables()) {
      const pb::Variable& variable = variables[index];
      int64_t& bytes = by_storage[variable.storage()];
      bytes = std::min(bytes + byte_count(variable), byte_count(variables[variable.storage()]));
    }
    pb::CostEstimate::Crossing& crossing = *estimate_.add_crossings();
    auto name_of = [&](int index) {
      const pb::Task& named = topology_.task(index);
      return named.name().empty() ? label(named) : named.name();
    };
    crossing.set_source(name_of(task));
    crossing.set_target(name_of(peer));
    crossing.set_source_rank(topology_.task(task).rank());
    crossing.set_target_rank(topology_.task(peer).rank());
    for (const auto& [storage, bytes] : by_storage) crossing.set_bytes(crossing.bytes() + bytes);
    for (const int end : {task, peer})
      seconds_[end] += crossing_seconds(crossing.bytes(), processor_);
  }

  const pb::TaskGraph& graph_;
  Processor processor_;
  Topology topology_;
  /// These have an entry for each task.
  std::vector<double> seconds_;
  std::vector<Footprint> footprints_;
  std::set<std::pair<int, std::string>> counted_;
  pb::CostEstimate estimate_;
};

}  // namespace

pb::CostEstimate estimate_cost(const pb::TaskGraph& graph, int ranks,
                               const std::vector<pb::RankProgram>& programs, Processor processor) {
  Estimator estimator(graph, ranks, processor);
  for (const pb::RankProgram& program : programs) estimator.add(program);
  return std::move(estimator).finish();
}

}  // namespace tugline
