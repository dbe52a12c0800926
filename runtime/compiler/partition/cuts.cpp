#include "runtime/compiler/partition/cuts.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/exec/optimizer_ops.h"

namespace tugline {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

using Positions = ir::Graph::Positions;

/// The positions between which a cut may lie.
struct Bounds {
  int lowest;
  int highest;
};

std::vector<Bounds> bounds_from_owners(const pb::Program& program, const ir::Graph& graph,
                                       int stages, const Owners& owners) {
  std::vector<Bounds> bounds(stages - 1, {0, position_count(program)});
  for (int i = 0; i < program.variables_size(); ++i) {
    const auto owner = owners.find(graph[i].name());
    const auto [first, last] = graph.positions(i);
    if (!is_persistent(graph[i]) || owner == owners.end() || last < 0) continue;
    for (int cut = 0; cut < stages - 1; ++cut) {
      auto& [lowest, highest] = bounds[cut];
      if (cut < owner->second) highest = std::min(highest, first);
      if (cut >= owner->second) lowest = std::max(lowest, first + 1);
    }
  }
  for (auto& [lowest, highest] : bounds) lowest = std::min(lowest, highest);
  return bounds;
}

/// Entry p is the bytes of the state that is first used before position p.
std::vector<double> cumulative_state(const pb::Program& program, const ir::Graph& graph) {
  // A gradient stands for Adam's two moments too.
  constexpr double kCopiesOfGradient = 3;
  std::vector<double> bytes(position_count(program) + 1);
  for (int i = 0; i < program.variables_size(); ++i) {
    const bool is_gradient = graph[i].kind() == pb::Variable::GRADIENT;
    const auto [first, last] = graph.positions(is_gradient ? graph[i].parameter() : i);
    if (!is_persistent(graph[i]) || last < 0 || graph.positions(i).last < 0) continue;
    bytes[first + 1] +=
        static_cast<double>(byte_count(graph[i])) * (is_gradient ? kCopiesOfGradient : 1);
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

/// Entry p is the time of all ops before position p, for one micro-batch. A parameter's first user
/// owns it, and so accumulates its gradient and updates it.
std::vector<double> cumulative_work(const pb::Program& program, const ir::Graph& graph,
                                    const CutOptions& options) {
  std::vector<double> work(position_count(program) + 1);
  std::vector<bool> updated(program.variables_size());
  for (const pb::Op& op : program.ops()) {
    int position = op.position();
    for (const int written : op.writes()) {
      const pb::Variable& gradient = program.variables(written);
      if (gradient.kind() != pb::Variable::GRADIENT) continue;
      const int first = std::min(
          {position, graph.positions(written).first, graph.positions(gradient.parameter()).first});
      if (!is_partial_sum(gradient)) position = first;
      if (updated[written]) continue;
      updated[written] = true;
      work[first + 1] += update_seconds(byte_count(gradient), options.processor) /
                         std::max(options.micro_batches, 1);
    }
    work[position + 1] += op_seconds(op, program.variables(), options.processor);
  }
  std::partial_sum(work.begin(), work.end(), work.begin());
  if (options.weight_of_state == 0) return work;
  const std::vector<double> state = cumulative_state(program, graph);
  const double seconds_for_a_byte = work.back() / std::max(state.back(), 1.0);
  for (size_t p = 0; p < work.size(); ++p)
    work[p] = std::lerp(work[p], seconds_for_a_byte * state[p], options.weight_of_state);
  return work;
}

/// Entry p is what a cut before position p costs each of its two stages.
std::vector<double> cut_costs(const pb::Program& program, const ir::Graph& graph,
                              const CutOptions& options, double total_work) {
  const std::set<int> inputs(program.feeds().begin(), program.feeds().end() - options.cache_size);
  std::vector<double> costs(position_count(program) + 2);
  for (int i = 0; i < program.variables_size(); ++i) {
    const pb::Variable& variable = graph[i];
    const auto [first, last] = graph.positions(i);
    if (last < 0 || variable.kind() == pb::Variable::CONSTANT || is_partial_sum(variable)) continue;
    double cost = crossing_seconds(byte_count(variable), options.processor);
    if (variable.kind() == pb::Variable::STATE) {
      // Stages that share a written buffer take turns. State that is only read crosses once a step.
      cost = graph.is_written(i) ? total_work : 0;
    }
    // The inputs enter at the first stage.
    costs[inputs.contains(i) ? 0 : first + 1] += cost;
    costs[last + 1] -= cost;
  }
  std::partial_sum(costs.begin(), costs.end(), costs.begin());
  return costs;
}

bool is_within(const std::string& module, const std::string& parent) {
  return module.starts_with(parent) &&
         (module.size() == parent.size() || module[parent.size()] == '.');
}

/// Returns the cuts that make the slowest stage fastest under the cost model.
Cuts balanced_cuts(const pb::Program& program, const ir::Graph& graph, const CutOptions& options,
                   std::vector<Bounds> bounds) {
  const int stages = options.stages;
  const int end = position_count(program);
  const std::vector<double> work = cumulative_work(program, graph, options);
  const std::vector<double> crossing = cut_costs(program, graph, options, work.back());
  bounds.push_back({end, end});

  // The sum of high powers ranks plans as their slowest stage does, and also balances the others.
  auto power = [](double share) {
    for (int doubling = 0; doubling < 4; ++doubling) share *= share;
    return share;
  };
  auto penalty = [&](int stage, int begin, int stop) {
    const double seconds = work[stop] - work[begin] + (stage > 0 ? crossing[begin] : 0) +
                           (stage < stages - 1 ? crossing[stop] : 0);
    // The user asked for this many stages, so one without work is the last resort.
    return power(work[stop] > work[begin] ? seconds / work.back() : 4.0);
  };

  // best[p] is the least penalty of the stages so far, if they end at position p.
  std::vector<double> best(end + 1, kImpossible);
  best[0] = 0;
  std::vector<std::vector<int>> begin_of(stages, std::vector<int>(end + 1));
  for (int stage = 0; stage < stages; ++stage) {
    std::vector<double> next(end + 1, kImpossible);
    for (int stop = bounds[stage].lowest; stop <= bounds[stage].highest; ++stop) {
      for (int begin = stage > 0 ? stop : 0; begin >= 0; --begin) {
        // The stage's own work only grows from here, so no earlier beginning can be better.
        if (power((work[stop] - work[begin]) / work.back()) > next[stop]) break;
        const double total = best[begin] + penalty(stage, begin, stop);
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
                const std::vector<Bounds>& bounds) {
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
  for (size_t i = 0; i < cuts.size(); ++i) cuts[i] = std::min(cuts[i], bounds[i].highest);
  return cuts;
}

/// Moves each cut that falls inside the update of a KV cache tensor to the start of that update.
void keep_cache_whole(const pb::Program& program, const ir::Graph& graph, int cache_size,
                      Cuts& cuts) {
  std::vector<Positions> updates;
  for (int back = cache_size; back > 0; --back) {
    const Positions old = graph.positions(program.feeds().end()[-back]);
    const int made = graph.positions(program.fetches().end()[-back]).first;
    updates.push_back({std::min(old.first, made), std::max(old.last, made)});
  }
  std::ranges::sort(updates, std::greater(), &Positions::first);
  for (const auto& [first, last] : updates) {
    for (int& cut : cuts) cut = first < cut && cut <= last ? first : cut;
  }
}

}  // namespace

int stage_at(const Cuts& cuts, int position) {
  return static_cast<int>(std::ranges::upper_bound(cuts, position) - cuts.begin());
}

Cuts choose_cuts(const pb::Program& program, const CutOptions& options, const Owners& owners) {
  if (!options.modules.empty() && std::ssize(options.modules) + 1 != options.stages) {
    throw Error(pb::Failure::CONFIG, "split makes ", options.modules.size() + 1,
                " stages, and the graph has ", options.stages);
  }
  const ir::Graph graph(program);
  const std::vector<Bounds> bounds = bounds_from_owners(program, graph, options.stages, owners);
  Cuts cuts = options.modules.empty() ? balanced_cuts(program, graph, options, bounds)
                                      : named_cuts(program, options.modules, bounds);
  keep_cache_whole(program, graph, options.cache_size, cuts);
  return cuts;
}

void assign_owners(const ir::Graph& graph, const Cuts& cuts, Owners& owners) {
  Owners first_users;
  for (int i = 0; i < graph.variables().size(); ++i) {
    if (!is_persistent(graph[i]) || graph.positions(i).first == Positions().first) continue;
    const int state = graph[i].kind() == pb::Variable::GRADIENT ? graph[i].parameter() : i;
    const int stage = stage_at(cuts, graph.positions(i).first);
    int& first = first_users.try_emplace(graph[state].name(), stage).first->second;
    first = std::min(first, stage);
  }
  for (const auto& [name, stage] : first_users) {
    const int owner = owners.try_emplace(name, stage).first->second;
    TUGLINE_CHECK(owner <= stage, "'", name, "' is used before the stage that owns it");
  }
}

}  // namespace tugline
