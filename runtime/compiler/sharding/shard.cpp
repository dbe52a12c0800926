#include "runtime/compiler/sharding/shard.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/sharding/rewrite.h"

namespace tugline {
namespace {

using sharding::Axes;
using sharding::Step;

/// By weight, for those that are split.
std::map<int, pb::WeightFate::Kind> kinds_of(const sharding::Graph& graph,
                                             const sharding::Plan& plan) {
  std::map<int, pb::WeightFate::Kind> kinds;
  for (const auto& [op, step] : plan.steps) {
    for (const sharding::Need& need : step.needs) {
      if (!need.source) continue;
      const bool sums = step.ending == Step::Ending::kAllReduce;
      kinds.try_emplace(need.source->root, sums ? pb::WeightFate::ROWS : pb::WeightFate::COLUMNS);
      if (graph.axes[op]->kind == Axes::Kind::kLookup) {
        kinds[need.source->root] = pb::WeightFate::VOCABULARY;
      }
    }
  }
  return kinds;
}

std::vector<pb::WeightFate> fates_of(const sharding::Graph& graph, const sharding::Plan& plan,
                                     int degree) {
  const auto kinds = kinds_of(graph, plan);
  std::vector<pb::WeightFate> fates;
  std::set<int> seen;
  const auto note = [&](int index, int reader) {
    if (!graph.is_weight(index) || !seen.insert(index).second) return;
    const pb::Variable& weight = graph.variable(index);
    pb::WeightFate& fate = fates.emplace_back();
    fate.set_name(weight.name());
    fate.set_bytes(byte_count(weight));
    if (kinds.contains(index)) {
      fate.set_kind(kinds.at(index));
    } else if (plan.reasons.contains(index)) {
      fate.set_reason(plan.reasons.at(index));
    } else if (weight.sizes_size() > 1 && degree > 1 && reader >= 0) {
      fate.set_reason(cat("it goes into ", graph.describe(reader),
                          ", and is not the weight of a product or table that can be split"));
    }
  };
  for (int i = 0; i < graph.program.ops_size(); ++i) {
    for (const int input : inputs_of(graph.program.ops(i))) note(input, i);
  }
  for (const int fetch : graph.program.fetches()) note(fetch, -1);
  return fates;
}

/// Above all the whole weights, which a rank would otherwise load.
void drop_unused_variables(pb::Program& program) {
  const auto for_each_use = [&](const std::function<int(int)>& index_of) {
    for (pb::Op& op : *program.mutable_ops()) renumber(op, index_of);
    for (int& feed : *program.mutable_feeds()) feed = index_of(feed);
    for (int& fetch : *program.mutable_fetches()) fetch = index_of(fetch);
  };
  std::map<int, int> indices;
  for_each_use([&](int index) { return indices[index] = index; });

  Variables kept;
  std::map<int, int> storages;
  for (auto& [before, after] : indices) {
    after = kept.size();
    pb::Variable& variable = *kept.Add() = std::move(*program.mutable_variables(before));
    variable.set_storage(storages.try_emplace(variable.storage(), after).first->second);
  }
  program.mutable_variables()->Swap(&kept);
  for_each_use([&](int index) { return indices.at(index); });
}

}  // namespace

ShardedProgram shard(const pb::Program& program, int degree, int rank, int cache_size) {
  TUGLINE_CHECK(rank >= 0 && rank < degree, "there is no rank ", rank, " among ", degree);
  const sharding::Graph graph(program, cache_size);
  if (degree == 1) return {program, {}, fates_of(graph, {}, degree)};

  const sharding::Plan plan = sharding::make_plan(graph, degree);
  ShardedProgram sharded = sharding::rewrite(graph, plan, degree, rank);
  run_passes(PassPhase::kCleanUp, sharded.program);
  drop_unused_variables(sharded.program);
  sharded.fates = fates_of(graph, plan, degree);
  return sharded;
}

}  // namespace tugline
