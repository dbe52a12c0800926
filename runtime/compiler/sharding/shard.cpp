#include "runtime/compiler/sharding/shard.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/sharding/rewrite.h"
#include "runtime/ir/compaction.h"

namespace tugline {
namespace {

using sharding::Axes;
using sharding::ShardedOp;

/// Says how each sharded weight is sharded.
std::map<int, pb::WeightSharding::Kind> kinds_of(const sharding::Analysis& analysis,
                                                 const sharding::Plan& plan) {
  std::map<int, pb::WeightSharding::Kind> kinds;
  for (const auto& [op, planned] : plan.ops) {
    for (const sharding::ShardedInput& sharded : planned.inputs) {
      if (!sharded.source) continue;
      const bool sums = planned.collective == ShardedOp::Collective::kAllReduce;
      kinds.try_emplace(sharded.source->root,
                        sums ? pb::WeightSharding::ROWS : pb::WeightSharding::COLUMNS);
      if (analysis.axes[op]->kind == Axes::Kind::kEmbedding) {
        kinds[sharded.source->root] = pb::WeightSharding::VOCABULARY;
      }
    }
  }
  return kinds;
}

std::vector<pb::WeightSharding> describe_weights(const sharding::Analysis& analysis,
                                                 const sharding::Plan& plan, int degree) {
  const auto kinds = kinds_of(analysis, plan);
  std::vector<pb::WeightSharding> weights;
  std::set<int> seen;
  const auto add = [&](int index, int reader) {
    if (!analysis.is_weight(index) || !seen.insert(index).second) return;
    const pb::Variable& weight = analysis.graph[index];
    pb::WeightSharding& entry = weights.emplace_back();
    entry.set_name(weight.name());
    entry.set_bytes(byte_count(weight));
    if (kinds.contains(index)) {
      entry.set_kind(kinds.at(index));
    } else if (plan.reasons.contains(index)) {
      entry.set_reason(plan.reasons.at(index));
    } else if (weight.sizes_size() > 1 && degree > 1 && reader >= 0) {
      entry.set_reason(cat("it goes into ", analysis.describe(reader),
                           ", and is not the weight of a matmul or embedding that can be sharded"));
    }
  };
  for (int i = 0; i < analysis.program.ops_size(); ++i) {
    for (const int input : inputs_of(analysis.program.ops(i))) add(input, i);
  }
  for (const int fetch : analysis.program.fetches()) add(fetch, -1);
  return weights;
}

}  // namespace

ShardedProgram shard(const pb::Program& program, int degree, int rank, int cache_size) {
  TUGLINE_CHECK(rank >= 0 && rank < degree, "there is no rank ", rank, " among ", degree);
  const sharding::Analysis analysis(program, cache_size);
  if (degree == 1) return {program, {}, describe_weights(analysis, {}, degree)};

  const sharding::Plan plan = sharding::make_plan(analysis, degree);
  ShardedProgram sharded = sharding::rewrite(analysis, plan, degree, rank);
  run_passes(PassPhase::kCleanUp, sharded.program);
  // The unsharded weights must go, or the rank would load them.
  std::vector<int> used = ir::referenced_variables(sharded.program);
  std::ranges::sort(used);
  ir::adopt_variables(sharded.program, used, [&](int i) { return sharded.program.variables(i); });
  sharded.weights = describe_weights(analysis, plan, degree);
  return sharded;
}

std::vector<pb::Program> shard_for_training(const pb::Program& program, int degree,
                                            StateSlices& slices,
                                            std::vector<pb::CostEstimate::WholeWeight>* /*whole*/) {
  for (const pb::Variable& variable : program.variables()) {
    if (variable.kind() == pb::Variable::STATE) slices.try_emplace(variable.name());
  }
  return std::vector<pb::Program>(degree, program);
}

}  // namespace tugline
