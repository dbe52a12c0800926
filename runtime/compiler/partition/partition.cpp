#include "runtime/compiler/partition/partition.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/exec/optimizer_ops.h"

namespace tugline {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

/// The positions of the ops that mention a variable.
struct Reach {
  int first = std::numeric_limits<int>::max();
  int last = -1;

  void include(int position) {
    first = std::min(first, position);
    last = std::max(last, position);
  }
};

std::vector<Reach> reach_of_variables(const pb::Program& program) {
  std::vector<Reach> reach(program.variables_size());
  for (const pb::Op& op : program.ops()) {
    for (const int variable : inputs_of(op)) reach[variable].include(op.position());
    for (const int variable : outputs_of(op)) reach[variable].include(op.position());
  }
  // The batch enters at the first stage.
  for (const int feed : program.feeds()) reach[feed].first = -1;
  return reach;
}

/// Where each cut may lie.
struct Bounds {
  int lowest;
  int highest;
};

std::vector<Bounds> bounds_from_owners(const pb::Program& program, int stages,
                                       const Owners& owners) {
  std::vector<Bounds> bounds(stages - 1, {0, position_count(program)});
  const std::vector<Reach> reach = reach_of_variables(program);
  for (int i = 0; i < program.variables_size(); ++i) {
    const auto owner = owners.find(program.variables(i).name());
    if (!is_persistent(program.variables(i)) || owner == owners.end() || reach[i].last < 0)
      continue;
    for (int cut = 0; cut < stages - 1; ++cut) {
      auto& [lowest, highest] = bounds[cut];
      if (cut < owner->second) highest = std::min(highest, reach[i].first);
      if (cut >= owner->second) lowest = std::max(lowest, reach[i].first + 1);
    }
  }
  for (auto& [lowest, highest] : bounds) lowest = std::min(lowest, highest);
  return bounds;
}

/// Entry p is the time of all ops before position p, for one micro-batch. A parameter's first user
/// owns it, and so sums its gradient and updates it.
std::vector<double> cumulative_work(const pb::Program& program, int micro_batches,
                                    Processor processor) {
  const std::vector<Reach> reach = reach_of_variables(program);
  std::vector<double> work(position_count(program) + 1);
  std::vector<bool> updated(program.variables_size());
  for (const pb::Op& op : program.ops()) {
    int position = op.position();
    for (const int written : op.writes()) {
      const pb::Variable& gradient = program.variables(written);
      if (gradient.kind() != pb::Variable::GRADIENT) continue;
      const int first =
          std::min({position, reach[written].first, reach[gradient.parameter()].first});
      if (!is_partial_sum(gradient)) position = first;
      if (updated[written]) continue;
      updated[written] = true;
      work[first + 1] +=
          update_seconds(byte_count(gradient), processor) / std::max(micro_batches, 1);
    }
    work[position + 1] += op_seconds(op, program.variables(), processor);
  }
  std::partial_sum(work.begin(), work.end(), work.begin());
  return work;
}

/// Entry p is what a cut before position p costs each of its two stages.
std::vector<double> cut_costs(const pb::Program& program, double total_work, Processor processor) {
  std::vector<bool> written(program.variables_size());
  for (const pb::Op& op : program.ops()) {
    for (const int variable : op.writes()) written[program.variables(variable).storage()] = true;
  }
  std::vector<double> costs(position_count(program) + 2);
  const std::vector<Reach> reach = reach_of_variables(program);
  for (int i = 0; i < program.variables_size(); ++i) {
    const pb::Variable& variable = program.variables(i);
    if (reach[i].last < 0 || variable.kind() == pb::Variable::CONSTANT || is_partial_sum(variable))
      continue;
    double cost = crossing_seconds(byte_count(variable), processor);
    if (variable.kind() == pb::Variable::STATE) {
      // Stages that share a written buffer take turns. State that is only read crosses once a step.
      cost = written[i] ? total_work : 0;
    }
    costs[reach[i].first + 1] += cost;
    costs[reach[i].last + 1] -= cost;
  }
  std::partial_sum(costs.begin(), costs.end(), costs.begin());
  return costs;
}

bool is_within(const std::string& module, const std::string& parent) {
  return module.starts_with(parent) &&
         (module.size() == parent.size() || module[parent.size()] == '.');
}

}  // namespace

int stage_at(const Cuts& cuts, int position) {
  return static_cast<int>(std::ranges::upper_bound(cuts, position) - cuts.begin());
}

Cuts balanced_cuts(const pb::Program& program, int stages, const Owners& owners, int micro_batches,
                   Processor processor) {
  const int end = position_count(program);
  const std::vector<double> work = cumulative_work(program, micro_batches, processor);
  const std::vector<double> crossing = cut_costs(program, work.back(), processor);
  std::vector<Bounds> bounds = bounds_from_owners(program, stages, owners);
  bounds.push_back({end, end});

  // The sum of high powers ranks plans as their slowest stage does, and also balances the others.
  auto badness = [&](int stage, int begin, int stop) {
    const double seconds = work[stop] - work[begin] + (stage > 0 ? crossing[begin] : 0) +
                           (stage < stages - 1 ? crossing[stop] : 0);
    // The user asked for this many stages, so one without work is the last resort.
    double power = work[stop] > work[begin] ? seconds / work.back() : 4.0;
    for (int doubling = 0; doubling < 4; ++doubling) power *= power;
    return power;
  };

  // best[p]: the least badness of the stages so far, if they end at position p.
  std::vector<double> best(end + 1, kImpossible);
  best[0] = 0;
  std::vector<std::vector<int>> begin_of(stages, std::vector<int>(end + 1));
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(end + 1, kImpossible);
    for (int stop = bounds[stage].lowest; stop <= bounds[stage].highest; ++stop) {
      for (int begin = stage > 0 ? stop : 0; begin >= 0; --begin) {
        const double total = best[begin] + badness(stage, begin, stop);
        if (total >= next[stop]) continue;
        next[stop] = total;
        begin_of[stage][stop] = begin;
      }
    }
    best = std::move(next);
  }
  TUGLINE_CHECK(best[end] < kImpossible, "no cuts satisfy the owners");

  Cuts cuts(stages - 1);
  for (int stage = stages - 1, stop = end; stage > 0; --stage) {
    stop = cuts[stage - 1] = begin_of[stage][stop];
  }
  return cuts;
}

Cuts named_cuts(const pb::Program& program, const std::vector<std::string>& modules,
                const Owners& owners) {
  Cuts cuts;
  const auto& calls = program.calls();
  auto search_from = calls.begin();
  for (const std::string& module : modules) {
    auto calls_it = [&](const pb::ModuleCall& call) { return is_within(call.module(), module); };
    const auto call = std::find_if(search_from, calls.end(), calls_it);
    if (call == calls.end() && std::ranges::none_of(calls, calls_it)) {
      throw Error(pb::Failure::CONFIG, "split names '", module,
                  "', which the forward pass never calls; name a module that runs");
    }
    if (call == calls.end()) {
      throw Error(pb::Failure::CONFIG, "split names '", module, "' after '",
                  modules[cuts.size() - 1],
                  "', but it runs first; list them in the order they run");
    }
    cuts.push_back(call->position());
    search_from = std::next(call);
  }
  const auto bounds = bounds_from_owners(program, static_cast<int>(cuts.size()) + 1, owners);
  for (size_t i = 0; i < cuts.size(); ++i) cuts[i] = std::min(cuts[i], bounds[i].highest);
  return cuts;
}

}  // namespace tugline
