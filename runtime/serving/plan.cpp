#include "runtime/serving/plan.h"

#include <set>

#include "runtime/base/error.h"
#include "runtime/compiler/partition/stage_parts.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/sharding/shard.h"
#include "runtime/ir/traits.h"
#include "runtime/serving/export_file.h"

namespace tugline {
namespace {

void refuse_changes_of_state(const pb::Program& program) {
  for (const pb::Op& op : program.ops()) {
    for (const int written : op.writes()) {
      const pb::Variable& memory = program.variables(program.variables(written).storage());
      if (!is_persistent(memory)) continue;
      throw Error(pb::Failure::CONFIG, "the program changes '", memory.name(), "' (", op.source(),
                  "), and a served one must not; capture the model in eval mode");
    }
  }
}

void check_dtype(const pb::TensorSpec& spec) {
  static const std::set<std::string> served{"float32", "float16", "bfloat16", "int64",
                                            "int32",   "int8",    "uint8",    "bool"};
  if (served.contains(spec.dtype())) return;
  throw Error(pb::Failure::CONFIG, "'", spec.name(), "' is ", spec.dtype(),
              ", which a DistModelTensor cannot hold; cast it in the model, or in export's fn");
}

class ServingPlanner {
 public:
  ServingPlanner(const ServingLayout& layout, int programs)
      : layout_(layout), held_(layout.ranks()) {
    plan_.ranks.resize(layout.ranks());
    for (int rank = 0; rank < layout.ranks(); ++rank) {
      for (int i = 0; i < programs; ++i) plan_.ranks[rank].add_parts();
      plan_.ranks[rank].set_is_last(rank >= layout.ranks() - layout.mp_degree);
      plan_.ranks[rank].set_answers(rank == layout.ranks() - layout.mp_degree);
    }
    for (int stage = 0; stage < layout.pp_degree; ++stage) plan_.forecast.add_stages();
  }

  /// The first program decides the stages, and is the one that the forecast shows.
  void add(int index, const pb::Program& program, const GrowingDims& growing_dims) {
    Cuts cuts;
    for (int share = 0; share < layout_.mp_degree; ++share) {
      const ShardedProgram sharded = shard(program, layout_.mp_degree, share, growing_dims.size());
      const Processor processor = layout_.on_gpus ? Processor::kGpu : Processor::kCpu;
      if (share == 0)
        cuts = chain_cuts(sharded.program, growing_dims, layout_.pp_degree, processor, owners_);
      auto parts = cut_into_parts(sharded.program, growing_dims, cuts);
      if (std::exchange(is_first_, false)) describe(sharded, parts);
      for (int stage = 0; stage < layout_.pp_degree; ++stage) {
        const int rank = stage * layout_.mp_degree + share;
        want_weights(rank, parts[stage].program(), sharded, program);
        *plan_.ranks[rank].mutable_parts(index) = std::move(parts[stage]);
      }
    }
  }

  ServingPlan take() && { return std::move(plan_); }

 private:
  struct Held {
    std::set<std::string> names;
    int64_t bytes = 0;
  };

  void want_weights(int rank, const pb::RankProgram& part, const ShardedProgram& sharded,
                    const pb::Program& unsharded) {
    for (const pb::Variable& variable : part.variables()) {
      if (!is_persistent(variable) || !held_[rank].names.insert(variable.name()).second) continue;
      pb::WantedWeight& wanted = *plan_.ranks[rank].add_weights();
      wanted.set_name(variable.name());
      *wanted.mutable_whole() = variable;
      if (const auto sliced = sharded.parts.find(variable.name()); sliced != sharded.parts.end()) {
        *wanted.mutable_slice() = sliced->second.slice;
        *wanted.mutable_whole() =
            *std::ranges::find(unsharded.variables(), sliced->second.source, &pb::Variable::name);
      }
      held_[rank].bytes += byte_count(variable);
    }
    auto& stage = *plan_.forecast.mutable_stages(rank / layout_.mp_degree);
    stage.set_weight_bytes(std::max(stage.weight_bytes(), held_[rank].bytes));
  }

  void describe(const ShardedProgram& sharded, const std::vector<pb::StagePlan::Part>& parts) {
    plan_.forecast.mutable_weights()->Assign(sharded.fates.begin(), sharded.fates.end());
    for (int index = 0; index < layout_.pp_degree; ++index) {
      auto& stage = *plan_.forecast.mutable_stages(index);
      const Ops& ops = parts[index].program().bodies(0).ops();
      stage.set_ops(ops.size());
      stage.set_all_reduces(std::ranges::count(ops, ir::kAllReduceOp, &pb::Op::type));
      stage.set_all_gathers(std::ranges::count(ops, ir::kAllGatherOp, &pb::Op::type));
      for (const pb::Op& op : ops) {
        if (op.module().empty()) continue;
        if (stage.first_module().empty()) stage.set_first_module(op.module());
        stage.set_last_module(op.module());
      }
    }
  }

  ServingLayout layout_;
  ServingPlan plan_;
  Owners owners_;
  /// By rank.
  std::vector<Held> held_;
  bool is_first_ = true;
};

}  // namespace

ServingPlan plan_serving(pb::ExportedModel model, const ServingLayout& layout) {
  std::ranges::for_each(model.inputs(), check_dtype);
  std::ranges::for_each(model.outputs(), check_dtype);
  const std::vector<pb::Program*> programs = programs_of(model);
  for (pb::Program* program : programs) {
    run_passes(PassPhase::kCleanUp, *program);
    refuse_changes_of_state(*program);
  }
  ServingPlanner planner(layout, static_cast<int>(programs.size()));
  // The last variant is the most general.
  for (int i = model.variants_size() - 1; i >= 0; --i) planner.add(i, *programs[i], {});
  if (model.has_decoder())
    planner.add(model.variants_size(), *programs.back(), model.decoder().growing_dims());
  ServingPlan plan = std::move(planner).take();
  for (pb::StagePlan& rank : plan.ranks)
    *rank.mutable_weight_checksums() = model.weight_checksums();
  plan.forecast.set_has_decoder(model.has_decoder());
  for (int stage = 0; stage < layout.pp_degree && layout.pp_degree > 1; ++stage) {
    if (plan.forecast.stages(stage).ops() > 0) continue;
    throw Error(pb::Failure::CONFIG, "pp_degree is ", layout.pp_degree,
                ", and the model has too few ops for so many stages");
  }
  return plan;
}

}  // namespace tugline
