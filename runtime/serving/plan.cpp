#include "runtime/serving/plan.h"

#include <set>

#include "runtime/base/error.h"
#include "runtime/compiler/partition/serving_stages.h"
#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/passes/widen_program.h"
#include "runtime/compiler/sharding/shard.h"
#include "runtime/ir/traits.h"
#include "runtime/serving/export_file.h"
#include "runtime/serving/export_weights.h"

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

/// Raises the estimate to the cache that one rank's part keeps.
void count_cache(const pb::StagePlan::Part& part, pb::ServingEstimate& estimate) {
  const pb::RankProgram& program = part.program();
  int64_t per_token = 0, per_sequence = 0;
  for (const pb::Op& op : program.bodies(0).ops()) {
    for (int argument = 1; argument <= 2 && op.type() == ir::kPagedAttentionOp; ++argument) {
      const pb::Variable& heads = program.variables(op.arguments(argument).variable());
      per_token += byte_count(heads) / heads.sizes().at(2);
    }
  }
  int feed = program.feeds_size() - part.growing_dims_size();
  for (const int dim : part.growing_dims()) {
    const pb::Variable& cache = program.variables(program.feeds(feed++));
    (dim < 0 ? per_sequence : per_token) +=
        byte_count(cache) / (dim < 0 ? 1 : std::max<int64_t>(cache.sizes(dim), 1));
  }
  estimate.set_cache_bytes_per_token(std::max(estimate.cache_bytes_per_token(), per_token));
  estimate.set_cache_bytes_per_sequence(
      std::max(estimate.cache_bytes_per_sequence(), per_sequence));
}

/// CPUs compute in float32. A decoder's cache and logits never leave the job, and so stay wide.
void widen_half_model(pb::ExportedModel& model) {
  const std::vector<pb::Program*> programs = programs_of(model);
  auto has_half_weights = [](const pb::Program* program) {
    return std::ranges::any_of(program->variables(), [](const pb::Variable& variable) {
      return is_persistent(variable) && is_half(variable);
    });
  };
  auto needs_halves = [](const pb::Program* program) { return reinterprets_halves(*program); };
  if (std::ranges::none_of(programs, has_half_weights) ||
      std::ranges::any_of(programs, needs_halves))
    return;
  for (int i = 0; i < std::ssize(programs); ++i) {
    pb::Program& program = *programs[i];
    const int decoder = i - model.variants_size();
    if (decoder < 0 || decoder >= model.decoders_size()) {
      widen_program(program, program.feeds_size(), program.fetches_size());
    } else {
      widen_program(program, program.feeds_size() - model.decoders(decoder).growing_dims_size(), 0);
    }
  }
}

class ServingPlanner {
 public:
  ServingPlanner(const ServingLayout& layout, int programs, StoredForms forms)
      : forms_(std::move(forms)),
        mesh_(layout.mesh()),
        processor_(layout.on_gpus ? Processor::kGpu : Processor::kCpu),
        held_(mesh_.ranks()) {
    for (int rank = 0; rank < mesh_.ranks(); ++rank) {
      pb::StagePlan& own = plan_.ranks.emplace_back();
      for (int i = 0; i < programs; ++i) own.add_parts();
      own.set_is_last(mesh_.coordinate(rank).stage == mesh_.stages - 1);
      own.set_answers(own.is_last() && mesh_.coordinate(rank).tensor == 0);
    }
    for (int stage = 0; stage < mesh_.stages; ++stage) plan_.estimate.add_stages();
  }

  /// The first program decides where the weights are, and is the one that the estimate shows.
  void add(int index, const pb::Program& program, const pb::Decoder& decoder = {}) {
    const GrowingDims& growing_dims = decoder.growing_dims();
    const CutOptions options{
        .stages = mesh_.stages, .processor = processor_, .cache_size = growing_dims.size()};
    Cuts cuts;
    for (int tensor = 0; tensor < mesh_.tensor; ++tensor) {
      const ShardedProgram sharded = shard(program, mesh_.tensor, tensor, options.cache_size);
      if (tensor == 0) {
        cuts = choose_cuts(sharded.program, options, owners_);
        assign_owners(ir::Graph(sharded.program), cuts, owners_);
      }
      auto parts = split_for_serving(sharded.program, growing_dims, cuts);
      if (std::exchange(is_first_, false)) describe(sharded, parts);
      for (int stage = 0; stage < mesh_.stages; ++stage) {
        const int rank = mesh_.rank({.stage = stage, .tensor = tensor});
        want_weights(rank, parts[stage].program(), sharded, program);
        parts[stage].set_is_paged(decoder.is_paged());
        count_cache(parts[stage], plan_.estimate);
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
      if (const auto sliced = sharded.slices.find(variable.name());
          sliced != sharded.slices.end()) {
        *wanted.mutable_slice() = sliced->second.slice;
        *wanted.mutable_whole() =
            *std::ranges::find(unsharded.variables(), sliced->second.source, &pb::Variable::name);
      }
      const auto form = forms_.find(wanted.whole().name());
      const bool stays_narrow =
          form != forms_.end() && variable.sizes_size() > 1 && variable.sizes_size() < 4;
      held_[rank].bytes +=
          stays_narrow ? form->second.bytes_of(element_count(variable)) : byte_count(variable);
    }
    auto& stage = *plan_.estimate.mutable_stages(mesh_.coordinate(rank).stage);
    stage.set_weight_bytes(std::max(stage.weight_bytes(), held_[rank].bytes));
  }

  void describe(const ShardedProgram& sharded, const std::vector<pb::StagePlan::Part>& parts) {
    plan_.estimate.mutable_weights()->Assign(sharded.weights.begin(), sharded.weights.end());
    for (int index = 0; index < mesh_.stages; ++index) {
      auto& stage = *plan_.estimate.mutable_stages(index);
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

  StoredForms forms_;
  DeviceMesh mesh_;
  Processor processor_;
  ServingPlan plan_;
  Owners owners_;
  /// The weights that each rank holds.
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
  ServingPlanner planner(layout, static_cast<int>(programs.size()), stored_forms_of(model));
  // A scope's weights are not in files, and keep their dtypes.
  if (!layout.on_gpus && !model.weight_files().empty()) widen_half_model(model);
  // The last variant is the most general.
  for (int i = model.variants_size() - 1; i >= 0; --i) planner.add(i, *programs[i]);
  int index = model.variants_size();
  for (const pb::Decoder& decoder : model.decoders())
    planner.add(index++, decoder.program(), decoder);
  for (; index < std::ssize(programs); ++index) planner.add(index, *programs[index]);
  ServingPlan plan = std::move(planner).take();
  for (pb::StagePlan& rank : plan.ranks)
    *rank.mutable_weight_checksums() = model.weight_checksums();
  plan.estimate.set_has_decoder(!model.decoders().empty());
  plan.estimate.set_is_paged(std::ranges::any_of(model.decoders(), &pb::Decoder::is_paged));
  for (int stage = 0; stage < layout.pp_degree && layout.pp_degree > 1; ++stage) {
    if (plan.estimate.stages(stage).ops() > 0) continue;
    throw Error(pb::Failure::CONFIG, "pp_degree is ", layout.pp_degree,
                ", and the model has too few ops for so many stages");
  }
  return plan;
}

}  // namespace tugline
