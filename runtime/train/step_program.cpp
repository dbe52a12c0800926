#include "runtime/train/step_program.h"

#include <cmath>
#include <map>

#include "runtime/base/error.h"
#include "runtime/compiler/partition/splitter.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/replica_ops.h"
#include "runtime/schedule/replica_graph.h"
#include "runtime/train/buckets.h"

namespace tugline {
namespace {

pb::Variable float64_scalar() {
  pb::Variable variable;
  variable.set_dtype("float64");
  return variable;
}

/// Makes an op without results run only if `predicate` is not 0.
void make_conditional(pb::Op& op, ir::Var predicate) {
  pb::Op inner = op;
  ir::Builder::replace(op, ir::kCondOp, {predicate});
  for (const int input : inputs_of(inner)) *op.add_arguments() = variable_value(input);
  *op.add_blocks()->add_ops() = std::move(inner);
  op.add_blocks();
}

class StepWriter {
 public:
  StepWriter(StepRequirements& requirements, ReplicaUses uses, const StepContext& context,
             int replica)
      : requirements_(requirements),
        uses_(std::move(uses)),
        options_(context.options),
        optimizer_(context.optimizer),
        owners_(context.owners),
        layout_(context.layout),
        placement_(context.placement),
        replica_(replica),
        builder_(*common_.mutable_variables()) {}

  std::vector<pb::RankProgram> write(bool has_checks) && {
    *common_.mutable_extensions() = optimizer_.extensions();
    broadcast_shared_state();
    cast_weights();
    add_up_partial_sums();
    if (requirements_.counts) divide_by_count();
    for (const std::string& name : requirements_.recorded)
      zero_scalar(owners_.at(name), add_presence(builder_, name));
    const std::optional<int> norm = layout_.clips ? clip() : std::nullopt;
    int first_group = 0;
    for (const pb::Optimizer::Member& member : optimizer_.members()) {
      add_updates(member, first_group);
      first_group += member.group_count();
    }
    for (auto& [task, views] : views_) {
      Ops& ops = *bodies_.at(task).second.mutable_ops();
      views.MergeFrom(ops);
      ops.Swap(&views);
    }

    for (auto& [ends, channel] : channels_) {
      add_channel(bodies_.at(ends.first).second, bodies_.at(ends.second).second,
                  std::move(channel));
      requirements_.dependencies.channels.insert(ends);
    }
    if (mesh().tensor > 1 && has_checks) broadcast_replicated_gradients();
    if (has_checks) add_checks();
    const std::vector<std::vector<int>> copies = exchange_before_commit();
    std::vector<pb::RankProgram> programs(layout_.ranks, common_);
    for (int rank = 0; rank < layout_.ranks && mesh().replicas > 1; ++rank) {
      programs[rank].mutable_reduction();
      // The buffers are overwritten even in a replica that has no micro-batch.
      programs[rank].mutable_written_state()->Assign(copies[rank].begin(), copies[rank].end());
    }
    for (const auto& [task, uses] : uses_.of_tasks) {
      const int rank = is_reduce_task(task) ? static_cast<int>(task - reduce_task(0))
                                            : layout_.rank_of[stage_of_task(task)];
      plan_buckets(task, uses, placement_, programs[rank]);
    }
    for (auto& [id, placed] : bodies_)
      *programs[placed.first].add_bodies() = std::move(placed.second);
    if (norm) programs[layout_.rank_of[0]].add_fetches(*norm);
    return programs;
  }

 private:
  int rank_of(int stage, Phase phase) const {
    return phase == Phase::kCommit ? 0 : layout_.rank_of[stage];
  }

  pb::Body& body(int stage, Phase phase) {
    auto& [rank, made] = bodies_[task_id(stage, phase)];
    rank = rank_of(stage, phase);
    made.set_task(task_id(stage, phase));
    return made;
  }

  void send(int variable, int from_stage, Phase from, int to_stage, Phase to) {
    if (rank_of(from_stage, from) == rank_of(to_stage, to)) return;
    pb::Channel& channel = channels_[{body(from_stage, from).task(), body(to_stage, to).task()}];
    // Nothing that is sent here changes before the commit, or again after that.
    channel.set_stable(true);
    if (std::ranges::count(channel.variables(), variable) == 0) channel.add_variables(variable);
  }

  ir::Builder& into(pb::Body& where) { return builder_.into(*where.mutable_ops(), pb::OPTIMIZE); }

  /// Appends an op whose result is a scalar.
  pb::Value compute(pb::Body& where, const std::string& type, ir::Arguments arguments) {
    const std::string name = cat("@", common_.variables_size());
    return into(where).compute(type, arguments,
                               builder_.named(name, pb::Variable::TEMPORARY, float64_scalar()));
  }

  void zero_scalar(int stage, ir::Var scalar) {
    pb::Body& prepare = body(stage, Phase::kPrepare);
    into(prepare).call_in_place("aten::resize_", {scalar, integers_value({}), {}});
    into(prepare).call_in_place("aten::zero_", {scalar});
  }

  void add_updates(const pb::Optimizer::Member& member, int first_group) {
    const ir::Var hyperparameters = builder_.named(cat(kHyperparameters, ".", common_.feeds_size()),
                                                   pb::Variable::FEED, float64_scalar());
    builder_.variable(hyperparameters).set_device(pb::Variable::HOST);
    common_.add_feeds(hyperparameters);
    std::map<std::pair<int, bool>, pb::Op*> python_steps;
    for (int group = 0; group < member.group_count(); ++group) {
      for (const std::string& name : optimizer_.groups(first_group + group).names()) {
        // As with a gradient of None, an unused parameter is left alone, even by weight decay.
        const auto trained = requirements_.trained.find(name);
        if (trained == requirements_.trained.end()) continue;
        const int owner = owners_.at(name);
        const bool is_divided = placement_.rows_of(name) != nullptr;
        placement_.check_optimizer_takes(name);
        if (is_divided && !placement_.divides_weights(name)) {
          uses_.of_tasks[task_id(owner, Phase::kUpdate)].push_back(
              {pb::Bucket::GATHER_IN_PLACE, name, trained->second});
        }
        if (!has_rows(trained->second)) continue;
        const pb::Variable shard = own_rows(trained->second);
        on_own_rows(owner, Phase::kPrepare, trained->second,
                    [&](ir::Builder& builder) { add_zero_gradient_op(builder, shard); });
        if (member.kind() == pb::Optimizer::PYTHON) {
          pb::Op*& step = python_steps[{owner, is_divided}];
          if (step == nullptr) step = &add_python_step(owner, is_divided, hyperparameters);
          add_to_python_step(*step, trained->second, group);
          continue;
        }
        on_own_rows(owner, Phase::kUpdate, trained->second, [&](ir::Builder& builder) {
          add_update_op(builder, shard, member.kind(), group, hyperparameters, options_.fast());
        });
        if (requirements_.optional.contains(name)) {
          make_conditional(*body(owner, Phase::kUpdate).mutable_ops()->rbegin(),
                           add_presence(builder_, name));
        }
      }
    }
  }

  const DeviceMesh& mesh() const { return placement_.mesh(); }

  bool has_rows(const pb::Variable& parameter) const {
    const auto [begin, end] = rows_in_replica(parameter, placement_, replica_);
    return begin < end || placement_.rows_of(parameter.name()) == nullptr;
  }
  pb::Variable own_rows(const pb::Variable& parameter) const {
    return shard_variable(parameter, rows_in_replica(parameter, placement_, replica_));
  }

  /// Has `add_ops` append ops for a parameter, and gives them this replica's rows of the weights.
  template <class AddOps>
  void on_own_rows(int stage, Phase phase, const pb::Variable& parameter, const AddOps& add_ops) {
    pb::Body& where = body(stage, phase);
    const pb::Variable shard = own_rows(parameter);
    const bool is_part_of_weights = !placement_.divides_weights(parameter.name()) &&
                                    element_count(shard) != element_count(parameter);
    if (!is_part_of_weights) return add_ops(into(where));
    const ir::Var weights = builder_.named(parameter.name(), pb::Variable::STATE, parameter);
    const ir::Var rows = builder_.view_of(weights, {shard.sizes().begin(), shard.sizes().end()});
    const auto [begin, end] = rows_in_replica(parameter, placement_, replica_);
    // The views come first in their body, so that a GPU can fuse the updates.
    builder_.into(views_[where.task()], pb::OPTIMIZE)
        .call(
            "aten::slice.Tensor",
            {weights, integer_value(0), integer_value(begin), integer_value(end), integer_value(1)},
            {rows});
    const int first = where.ops_size();
    add_ops(into(where));
    for (int i = first; i < where.ops_size(); ++i)
      renumber(*where.mutable_ops(i),
               [&](int index) { return index == weights.index ? rows.index : index; });
  }

  /// Each rank calls such an optimiser once for the parameters that it alone updates, and once for
  /// those that every replica does.
  pb::Op& add_python_step(int stage, bool is_divided, ir::Var recipe) {
    pb::Op& step = into(body(stage, Phase::kUpdate))
                       .call("tugline_python::step", {{}, {}, {}, {}, {}, recipe});
    // If it draws noise from torch, the ranks that update one parameter must draw the same.
    if (mesh().replicas > 1 || mesh().tensor > 1)
      step.set_random_ordinal(1 + stage + (is_divided ? (1 + replica_) * layout_.stages() : 0));
    return step;
  }

  /// A parameter's state is packed into one tensor of bytes.
  void add_to_python_step(pb::Op& step, const pb::Variable& parameter, int group) {
    const std::string& name = parameter.name();
    pb::Variable bytes;
    bytes.set_dtype("uint8");
    const ir::Var weights = builder_.named(name, pb::Variable::STATE, parameter);
    const ir::Var state =
        builder_.named(optimizer_state_name(name, "state"), pb::Variable::STATE, bytes);
    pb::Value presence;
    if (requirements_.optional.contains(name)) presence = add_presence(builder_, name);
    int argument = 0;
    for (const pb::Value& item : ir::Arguments{weights, add_gradient(builder_, parameter), presence,
                                               state, integer_value(group)}) {
      *step.mutable_arguments(argument++)->mutable_list()->add_items() = item;
    }
  }

  /// Has the replicas sum their scalars, and take the first one's buffers unless those have gone
  /// from each to the next. Returns each rank's buffers.
  std::vector<std::vector<int>> exchange_before_commit() {
    std::vector<std::vector<int>> buffers(layout_.ranks);
    if (mesh().replicas == 1) return buffers;
    auto add = [&](pb::Bucket::Kind kind, const std::string& name, ir::Var variable) {
      const int rank = layout_.rank_of[owners_.at(name)];
      if (kind == pb::Bucket::COPY) buffers[rank].push_back(variable);
      if (kind == pb::Bucket::SUM || options_.fast() || uses_.is_sequential)
        uses_.of_tasks[reduce_task(rank)].push_back({kind, name, builder_[variable]});
    };
    for (auto& [task, uses] : uses_.of_tasks) {
      if (uses_.is_sequential)
        std::erase_if(uses, [](const ReplicaUse& use) { return use.kind == pb::Bucket::COPY; });
    }
    for (const std::string& name : requirements_.optional)
      add(pb::Bucket::SUM, name, add_presence(builder_, name));
    for (const std::string& name : requirements_.written) {
      add(name == kTotalCount ? pb::Bucket::SUM : pb::Bucket::COPY, name,
          builder_.named(name, pb::Variable::STATE, float64_scalar()));
    }
    return buffers;
  }

  pb::Body& reduce_body(int rank) {
    auto& placed = bodies_[reduce_task(rank)];
    placed.first = rank;
    placed.second.set_task(reduce_task(rank));
    return placed.second;
  }

  /// Each rank of a tensor-parallel group has computed these. Their parameters would drift apart if
  /// a kernel were not deterministic, or rounded otherwise on another host.
  void broadcast_replicated_gradients() {
    std::map<int, pb::Value> by_rank;
    auto add = [&](int stage, ir::Var gradient) {
      *by_rank[layout_.rank_of[stage]].mutable_list()->add_items() = gradient;
    };
    for (const auto& [name, parameter] : requirements_.trained) {
      if (placement_.is_sliced(name) || parameter.has_sparse_gradient()) continue;
      if (has_rows(parameter)) add(owners_.at(name), add_gradient(builder_, own_rows(parameter)));
      if (!requirements_.partial_sums.contains(name)) continue;
      for (const int stage : requirements_.partial_sums.at(name))
        add(stage, add_sum_of_stage(builder_, parameter, stage));
    }
    for (const auto& [rank, gradients] : by_rank) {
      pb::Op& op = into(reduce_body(rank)).call("tugline::broadcast_", {gradients});
      for (const int gradient : inputs_of(op)) op.add_writes(gradient);
    }
  }

  /// Has the ranks check, before the commit, that the gradients are finite and the count is not 0.
  void add_checks() {
    // A check goes into the last task that changes the stage's gradients.
    auto body_for = [&](int stage) -> pb::Body& {
      if (mesh().replicas == 1)
        return body(stage, layout_.deferring.contains(stage) ? Phase::kWeights : Phase::kBackward);
      return reduce_body(layout_.rank_of[stage]);
    };
    for (const auto& [name, parameter] : requirements_.trained) {
      if (has_rows(parameter))
        body_for(owners_.at(name)).add_finite(add_gradient(builder_, own_rows(parameter)));
    }
    for (const auto& [name, stages] : requirements_.partial_sums) {
      for (const int stage : stages)
        body_for(stage).add_finite(
            add_sum_of_stage(builder_, requirements_.trained.at(name), stage));
    }
    if (!requirements_.counts) return;
    const ir::Var total = builder_.named(kTotalCount, pb::Variable::STATE, float64_scalar());
    const ir::Var inverse = builder_.named("1 / count", pb::Variable::TEMPORARY, float64_scalar());
    builder_.into(*body_for(0).mutable_ops()).call("aten::reciprocal", {total}, {inverse});
    body_for(0).add_finite(inverse);
  }

  void broadcast_shared_state() {
    for (const auto& [name, use] : requirements_.shared) {
      if (requirements_.written.contains(name)) {
        throw Error(pb::Failure::CONFIG, "several stages read '", name,
                    "', and only some of this step's micro-batches write it; name a split that "
                    "keeps its uses on one stage");
      }
      const int owner = owners_.at(name);
      const bool is_gathered = placement_.divides_weights(name);
      const ir::Var state =
          builder_.named(is_gathered ? gathered_name(name) : name, pb::Variable::STATE, use.first);
      for (const int reader : use.second) {
        send(state, owner, Phase::kPrepare, reader, Phase::kPrepare);
        // The copy lies in the link's memory, which the next step's copy can then use again.
        if (layout_.rank_of[reader] != layout_.rank_of[owner] && !options_.on_gpus())
          into(body(reader, Phase::kUpdate)).call_in_place("aten::set_", {state});
      }
      if (!is_gathered) continue;
      pb::Body& prepare = body(owner, Phase::kPrepare);
      uses_.of_tasks[prepare.task()].push_back(
          add_gather_op(into(prepare), state, use.first, placement_));
    }
    // The passes release a gathered weight, perhaps before it has gone out.
    for (auto& [ends, channel] : channels_)
      channel.set_stable(!uses_.of_tasks.contains(ends.first));
  }

  void cast_weights() {
    for (const auto& [name, cast] : requirements_.casts) {
      if (requirements_.written.contains(cast.weight.name())) {
        throw Error(pb::Failure::CONFIG, "autocast casts '", cast.weight.name(),
                    "' once a step, and only some of this step's micro-batches write it; write it "
                    "in all of them or in none");
      }
      const ir::Var copy = builder_.named(name, pb::Variable::STATE, cast.copy);
      const ir::Var weight = builder_.named(cast.weight.name(), pb::Variable::STATE, cast.weight);
      builder_.into(*body(cast.stage, Phase::kPrepare).mutable_ops(), pb::LR)
          .call_in_place("tugline::cast_", {copy, weight});
    }
  }

  void add_up_partial_sums() {
    const Phase phase = layout_.clips ? Phase::kMeasure : Phase::kUpdate;
    for (const auto& [name, stages] : requirements_.partial_sums) {
      const pb::Variable& parameter = requirements_.trained.at(name);
      const pb::Value sizes = integers_value({parameter.sizes().begin(), parameter.sizes().end()});
      const ir::Var gradient = add_gradient(builder_, parameter);
      const int owner = owners_.at(name);
      for (const int stage : stages) {
        const ir::Var sum = add_sum_of_stage(builder_, parameter, stage);
        pb::Body& prepare = body(stage, Phase::kPrepare);
        into(prepare).call_in_place("aten::resize_", {sum, sizes, {}});
        into(prepare).call_in_place("aten::zero_", {sum});
        // The owner would keep state that it is sent, and with it the link's memory.
        const ir::Var sent =
            builder_.named(cat(name, "@SENT", stage), pb::Variable::TEMPORARY, builder_[sum]);
        builder_.variable(sent).set_storage(sum);
        into(body(stage, Phase::kShare)).call("aten::alias", {sum}, {sent});
        send(sent, stage, Phase::kShare, owner, phase);
        requirements_.dependencies.channels.emplace(task_id(stage, Phase::kShare),
                                                    task_id(owner, phase));
        into(body(owner, phase))
            .call_in_place("aten::add_.Tensor", {gradient, sent, integer_value(1)});
      }
    }
  }

  void divide_by_count() {
    if (layout_.rank_of[0] != 0) {
      throw Error(pb::Failure::CONFIG,
                  "with a loss that has a count, 'forward.0' must be on rank 0");
    }
    const ir::Var total = builder_.named(kTotalCount, pb::Variable::STATE, float64_scalar());
    zero_scalar(0, total);
    const Phase phase = layout_.clips ? Phase::kMeasure : Phase::kUpdate;
    for (const auto& [name, parameter] : requirements_.trained) {
      if (!has_rows(parameter)) continue;
      const ir::Var gradient = add_gradient(builder_, own_rows(parameter));
      send(total, 0, Phase::kCommit, owners_.at(name), phase);
      into(body(owners_.at(name), phase)).call_in_place("aten::div_.Tensor", {gradient, total});
    }
  }

  /// Replaces the norms of the shards on an axis by those of the whole gradients.
  template <class IsSharded>
  void combine_norms_on(std::string_view axis, const std::vector<const pb::Variable*>& parameters,
                        pb::Value& norms, const IsSharded& is_sharded) {
    std::map<int, pb::Op*> ops;
    for (int i = 0; i < std::ssize(parameters); ++i) {
      if (!is_sharded(parameters[i]->name())) continue;
      const int owner = owners_.at(parameters[i]->name());
      pb::Op*& op = ops[owner];
      if (op == nullptr) {
        op = &into(body(owner, Phase::kMeasure)).call(ir::kCombineNormsOp, {{}, {}}, {-1});
        op->mutable_arguments(1)->set_text(std::string(axis));
      }
      pb::Value& norm = *norms.mutable_list()->mutable_items(i);
      *op->mutable_arguments(0)->mutable_list()->add_items() = norm;
      norm = builder_.temporary_like(float64_scalar());
      *op->mutable_results(0)->mutable_list()->add_items() = norm;
    }
  }

  /// Appends the ops of `torch.nn.utils.clip_grad_norm_`. Returns the variable of the norm.
  std::optional<int> clip() {
    auto norm_of = [&](pb::Body& where, const pb::Value& tensor) {
      return compute(where, "aten::linalg_vector_norm",
                     {tensor, real_value(2), {}, boolean_value(false), {}});
    };
    std::vector<const pb::Variable*> clipped;
    pb::Value norms;
    for (const std::string& name : optimizer_.clipped()) {
      if (!requirements_.trained.contains(name)) continue;
      const pb::Variable& parameter = *clipped.emplace_back(&requirements_.trained.at(name));
      pb::Body& measure = body(owners_.at(name), Phase::kMeasure);
      pb::Value gradient = add_gradient(builder_, own_rows(parameter));
      if (!has_rows(parameter))
        gradient =
            compute(measure, "aten::new_zeros", {gradient, integers_value({}), {}, {}, {}, {}});
      *norms.mutable_list()->add_items() = norm_of(measure, gradient);
    }
    if (clipped.empty()) return std::nullopt;
    combine_norms_on(kReplicaAxis, clipped, norms,
                     [&](auto& name) { return placement_.rows_of(name) != nullptr; });
    combine_norms_on(kTensorAxis, clipped, norms,
                     [&](auto& name) { return placement_.is_sliced(name); });
    for (int i = 0; i < std::ssize(clipped); ++i) {
      send(norms.list().items(i).variable(), owners_.at(clipped[i]->name()), Phase::kMeasure, 0,
           Phase::kClip);
    }

    pb::Body& gather = body(0, Phase::kClip);
    const pb::Value total =
        norm_of(gather, compute(gather, "aten::stack", {norms, integer_value(0)}));
    // The user wants only the norm.
    if (std::isinf(options_.clip_norm())) return total.variable();
    pb::Value factor =
        compute(gather, "aten::add.Tensor", {total, real_value(1e-6), integer_value(1)});
    factor = compute(gather, "aten::reciprocal", {factor});
    factor = compute(gather, "aten::mul.Tensor", {factor, real_value(options_.clip_norm())});
    factor = compute(gather, "aten::clamp", {factor, {}, real_value(1)});
    for (const pb::Variable* parameter : clipped) {
      const int owner = owners_.at(parameter->name());
      if (!has_rows(*parameter)) continue;
      const ir::Var gradient = add_gradient(builder_, own_rows(*parameter));
      send(factor.variable(), 0, Phase::kClip, owner, Phase::kUpdate);
      into(body(owner, Phase::kUpdate)).call_in_place("aten::mul_.Tensor", {gradient, factor});
    }
    return total.variable();
  }

  StepRequirements& requirements_;
  ReplicaUses uses_;
  const pb::PipelineOptions& options_;
  const pb::Optimizer& optimizer_;
  const Owners& owners_;
  const Layout& layout_;
  const StatePlacement& placement_;
  int replica_;
  /// All ranks number the variables alike.
  pb::RankProgram common_;
  ir::Builder builder_;
  /// Each task's rank and body.
  std::map<int64_t, std::pair<int, pb::Body>> bodies_;
  std::map<int64_t, Ops> views_;
  std::map<std::pair<int64_t, int64_t>, pb::Channel> channels_;
};

}  // namespace

void add_up_counts(pb::Program& program, int count) {
  ir::Builder builder(program);
  const ir::Var total = builder.named(kTotalCount, pb::Variable::STATE, float64_scalar());
  pb::Op& op =
      builder.call_in_place("aten::add_.Tensor", {total, variable_value(count), integer_value(1)});
  op.set_role(pb::BACKWARD);
  // This position precedes every cut, even one at 0.
  op.set_position(-1);
}

void record_presences(pb::Program& program) {
  if (program.optional_gradients().empty()) return;
  const ir::Graph graph(program);
  Ops added;
  ir::Builder builder(program);
  for (const pb::OptionalGradient& optional : program.optional_gradients()) {
    // The program may have lost its backward pass, or the part for an untrained parameter.
    if (!graph.is_written(optional.gradient())) continue;
    const int parameter = graph[optional.gradient()].parameter();
    const int producer = graph.producer(optional.presence());
    TUGLINE_CHECK(producer >= 0, "no op says whether '", graph[parameter].name(),
                  "' has a gradient");
    const ir::Var presence = add_presence(builder, graph[parameter].name());
    builder.variable(presence).set_parameter(parameter);
    // This takes the maximum, because passes would rewrite a sum as that of a real gradient.
    builder.into(added, graph.op(producer))
        .call_in_place("aten::clamp_min_.Tensor", {presence, variable_value(optional.presence())});
  }
  program.mutable_ops()->MergeFrom(added);
}

std::vector<pb::RankProgram> step_programs(StepRequirements& requirements, ReplicaUses uses,
                                           const StepContext& context, int replica,
                                           bool has_checks) {
  return StepWriter(requirements, std::move(uses), context, replica).write(has_checks);
}

}  // namespace tugline
