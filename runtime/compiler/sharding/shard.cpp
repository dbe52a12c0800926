#include "runtime/compiler/sharding/shard.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/sharding/rewrite.h"
#include "runtime/compiler/sharding/rewrite_step.h"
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

/// Returns the state that a training step cannot shard, with the reasons.
std::map<int, std::string> unshardable_state(const ir::Graph& graph, const StateSlices& slices) {
  std::map<int, std::string> reasons;
  for (const pb::Op& op : graph.ops()) {
    if (op.type() == "aten::embedding" && op.arguments(4).boolean())
      reasons[graph[op.arguments(0)].storage()] = "its gradient is sparse";
  }
  for (int i = 0; i < graph.variables().size(); ++i) {
    const pb::Variable& state = graph[i];
    if (state.kind() != pb::Variable::STATE) continue;
    if (const auto known = slices.find(state.name()); known != slices.end()) {
      if (known->second.empty())
        reasons[i] = "its optimiser, or an earlier program, needs all of it";
    } else if (state.has_sparse_gradient()) {
      reasons[i] = "its gradient is sparse";
    } else if (state.storage() != i) {
      reasons[i] = reasons[state.storage()] = "it shares its memory with other state";
    } else if (state.lazy() || !is_contiguous(state)) {
      reasons[i] = "it is not contiguous";
    }
  }
  return reasons;
}

/// Returns each rank's slice of a weight, or nothing unless some of its uses, each of which may
/// take a range of it, cover one dimension.
std::vector<pb::Slice> slices_of(const pb::Variable& weight,
                                 const std::vector<const sharding::ShardSource*>& uses,
                                 const sharding::Plan& plan, int degree) {
  const ir::Placement& first = uses[0]->placement;
  const int64_t units = plan.units.at(first.origin);
  std::vector<pb::Slice> slices(degree);
  for (int64_t done = 0; done < weight.sizes(first.dim);) {
    const auto next = std::ranges::find_if(uses, [&](const sharding::ShardSource* use) {
      return use->offset == done && use->placement.dim == first.dim &&
             plan.units.at(use->placement.origin) == units;
    });
    if (next == uses.end()) return {};
    const ir::Placement& placement = (*next)->placement;
    for (int rank = 0; rank < degree; ++rank) {
      slices[rank].set_dim(first.dim);
      const auto shard = sharding::RankShard::of(units, degree, rank);
      for (const auto& [begin, end] : shard.ranges(placement, placement.repeats.factor, done)) {
        pb::Slice::Range& range = *slices[rank].add_ranges();
        range.set_begin(begin);
        range.set_end(end);
      }
    }
    done += placement.period() * placement.repeats.factor;
  }
  return slices;
}

/// Slices the state that `slices` lacks, as the forward pass would be sharded for serving.
void settle_state(const pb::Program& step, int degree, StateSlices& slices,
                  std::vector<pb::CostEstimate::WholeWeight>* whole) {
  const auto is_new = [&](const pb::Variable& variable) {
    return variable.kind() == pb::Variable::STATE && !slices.contains(variable.name());
  };
  if (std::ranges::none_of(step.variables(), is_new) && whole == nullptr) return;
  pb::Program forward;
  *forward.mutable_variables() = step.variables();
  *forward.mutable_feeds() = step.feeds();
  *forward.mutable_fetches() = step.fetches();
  for (const pb::Op& op : step.ops()) {
    if (op.role() == pb::FORWARD) *forward.add_ops() = op;
  }
  sharding::Analysis analysis(forward, 0, sharding::Analysis::Purpose::kTraining);
  const std::map<int, std::string> unshardable = unshardable_state(analysis.graph, slices);
  for (const auto& [index, reason] : unshardable) analysis.whole_weights.insert(index);
  sharding::Plan plan = sharding::make_plan(analysis, degree);
  for (const auto& [index, reason] : unshardable) {
    if (analysis.graph[index].sizes_size() > 1) plan.reasons[index] = reason;
  }

  std::map<int, std::vector<const sharding::ShardSource*>> uses;
  for (const auto& [op, planned] : plan.ops) {
    for (const sharding::ShardedInput& sharded : planned.inputs) {
      if (sharded.source) uses[sharded.source->root].push_back(&*sharded.source);
    }
  }
  // State that only dead code reads is left for the program that first needs it.
  const ir::Graph graph(step);
  for (int i = 0; i < step.variables_size(); ++i) {
    if (!is_new(graph[i]) || !(graph.is_read(i) || graph.is_written(i) || graph.is_fetched(i)))
      continue;
    slices[graph[i].name()] =
        uses.contains(i) ? slices_of(graph[i], uses[i], plan, degree) : std::vector<pb::Slice>();
  }
  if (whole == nullptr) return;
  for (const pb::WeightSharding& weight : describe_weights(analysis, plan, degree)) {
    const bool has_shards = weight.kind() != pb::WeightSharding::REPLICATED;
    if (!slices.at(weight.name()).empty() || (weight.reason().empty() && !has_shards)) continue;
    pb::CostEstimate::WholeWeight& entry = whole->emplace_back();
    entry.set_name(weight.name());
    entry.set_bytes(weight.bytes());
    entry.set_reason(has_shards ? "its uses cannot all be sharded in one way" : weight.reason());
  }
}

/// Has the ops work on a copy of each of those variables, which is copied back after every change.
void work_on_copies(pb::Program& step, const std::set<int>& state) {
  ir::Builder builder(step);
  for (const int original : state) {
    const ir::Var copy = builder.make_contiguous(builder.temporary_like(builder[original]));
    for (pb::Variable& view : *step.mutable_variables()) {
      if (view.storage() == original && !is_persistent(view)) view.set_storage(copy);
    }
    const auto is_copy = [&](int index) { return builder[index].storage() == copy.index; };
    Ops ops;
    bool is_made = false;
    for (pb::Op& op : *step.mutable_ops()) {
      renumber(op, [&](int index) { return index == original ? copy.index : index; });
      if (!is_made && std::ranges::any_of(variables_of(op), is_copy)) {
        builder.into(ops, op).call("aten::clone", {variable_value(original), {}}, {copy});
        is_made = true;
      }
      const pb::Op& moved = *ops.Add() = std::move(op);
      if (std::ranges::any_of(moved.writes(), is_copy)) {
        builder.into(ops, moved)
            .call_in_place("aten::copy_", {variable_value(original), copy, boolean_value(false)});
      }
    }
    step.mutable_ops()->Swap(&ops);
  }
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
                                            std::vector<pb::CostEstimate::WholeWeight>* whole) {
  pb::Program step = program;
  run_passes(PassPhase::kCleanUp, step);
  settle_state(step, degree, slices, whole);
  while (true) {
    const sharding::Analysis analysis(step, 0, sharding::Analysis::Purpose::kTraining);
    const sharding::StepPlacements placements = sharding::place_step(analysis, slices);
    if (!placements.state_to_copy.empty()) {
      work_on_copies(step, placements.state_to_copy);
      continue;
    }
    std::vector<pb::Program> programs;
    programs.reserve(degree);
    for (int rank = 0; rank < degree; ++rank) {
      ir::MutableGraph graph(
          programs.emplace_back(sharding::rewrite_step(analysis, placements, rank)));
      sharding::fuse_sharded_losses(graph);
      graph.commit();
    }
    return programs;
  }
}

}  // namespace tugline
