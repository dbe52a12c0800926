#include "runtime/train/step_program.h"

#include <cmath>
#include <map>

#include "runtime/base/error.h"
#include "runtime/compiler/partition/splitter.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/traits.h"
#include "runtime/schedule/replica_graph.h"
#include "runtime/train/replicas.h"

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
  StepWriter(StepRequirements& requirements, const pb::PipelineOptions& options,
             const pb::Optimizer& optimizer, const Owners& owners, const Layout& layout)
      : requirements_(requirements),
        options_(options),
        optimizer_(optimizer),
        owners_(owners),
        layout_(layout),
        builder_(*common_.mutable_variables()) {}

  std::vector<pb::RankProgram> write() && {
    *common_.mutable_extensions() = optimizer_.extensions();
    broadcast_shared_state();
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

    for (auto& [ends, channel] : channels_) {
      add_channel(bodies_.at(ends.first).second, bodies_.at(ends.second).second,
                  std::move(channel));
      requirements_.dependencies.channels.insert(ends);
    }
    const std::vector<pb::RankProgram> reductions = plan_reductions();
    std::vector<pb::RankProgram> programs(layout_.ranks, common_);
    for (size_t rank = 0; rank < reductions.size(); ++rank)
      programs[rank].MergeFrom(reductions[rank]);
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
    std::map<int, pb::Op*> python_steps;
    for (int group = 0; group < member.group_count(); ++group) {
      for (const std::string& name : optimizer_.groups(first_group + group).names()) {
        // As with a gradient of None, an unused parameter is left alone, even by weight decay.
        const auto trained = requirements_.trained.find(name);
        if (trained == requirements_.trained.end()) continue;
        const int owner = owners_.at(name);
        add_zero_gradient_op(into(body(owner, Phase::kPrepare)), trained->second);
        if (member.kind() == pb::Optimizer::PYTHON) {
          pb::Op*& step = python_steps[owner];
          if (step == nullptr) step = &add_python_step(owner, hyperparameters);
          add_to_python_step(*step, trained->second, group);
          continue;
        }
        pb::Body& update = body(owner, Phase::kUpdate);
        add_update_op(into(update), trained->second, member.kind(), group, hyperparameters,
                      options_.fast());
        if (requirements_.optional.contains(name))
          make_conditional(*update.mutable_ops()->rbegin(), add_presence(builder_, name));
      }
    }
  }

  /// Each stage calls each such optimiser once, for all the parameters that it owns.
  pb::Op& add_python_step(int stage, ir::Var recipe) {
    pb::Op& step = into(body(stage, Phase::kUpdate))
                       .call("tugline_python::step", {{}, {}, {}, {}, {}, recipe});
    // An optimiser that draws noise from torch must draw the same in each replica.
    if (options_.replicas() > 1) step.set_random_ordinal(1 + stage);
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

  /// Returns what each rank's program needs for the all-reduce between replicas.
  std::vector<pb::RankProgram> plan_reductions() {
    if (options_.replicas() <= 1) return {};
    auto owner_of = [&](const std::string& name) { return layout_.rank_of[owners_.at(name)]; };
    std::vector<std::vector<int>> sums(layout_.ranks);
    std::vector<std::vector<int>> copies(layout_.ranks);
    for (const std::string& name : requirements_.completed)
      sums[owner_of(name)].push_back(add_gradient(builder_, requirements_.trained.at(name)));
    // These come last, because they are recorded at the end of a backward pass.
    for (const std::string& name : requirements_.optional)
      sums[owner_of(name)].push_back(add_presence(builder_, name));
    for (const std::string& name : requirements_.written) {
      const ir::Var state = builder_.named(name, pb::Variable::STATE, float64_scalar());
      (name == kTotalCount ? sums : copies)[owner_of(name)].push_back(state);
    }
    std::vector<pb::RankProgram> parts(layout_.ranks);
    for (int rank = 0; rank < layout_.ranks; ++rank) {
      *parts[rank].mutable_reduction() =
          plan_reduction(common_.variables(), sums[rank], copies[rank]);
      // The buffers are overwritten even in a replica that has no micro-batch.
      parts[rank].mutable_written_state()->Assign(copies[rank].begin(), copies[rank].end());
    }
    return parts;
  }

  void broadcast_shared_state() {
    for (const auto& [name, use] : requirements_.shared) {
      if (requirements_.written.contains(name)) {
        throw Error(pb::Failure::CONFIG, "several stages read '", name,
                    "', and only some of this step's micro-batches write it; name a split that "
                    "keeps its uses on one stage");
      }
      const ir::Var state = builder_.named(name, pb::Variable::STATE, use.first);
      for (const int reader : use.second)
        send(state, owners_.at(name), Phase::kPrepare, reader, Phase::kPrepare);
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
            builder_.named(cat(name, "@SENT", stage), pb::Variable::TEMPORARY, parameter);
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
      const ir::Var gradient = add_gradient(builder_, parameter);
      send(total, 0, Phase::kCommit, owners_.at(name), phase);
      into(body(owners_.at(name), phase)).call_in_place("aten::div_.Tensor", {gradient, total});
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
      const ir::Var gradient =
          add_gradient(builder_, *clipped.emplace_back(&requirements_.trained.at(name)));
      const pb::Value norm = norm_of(body(owners_.at(name), Phase::kMeasure), gradient);
      send(norm.variable(), owners_.at(name), Phase::kMeasure, 0, Phase::kClip);
      *norms.mutable_list()->add_items() = norm;
    }
    if (clipped.empty()) return std::nullopt;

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
      const ir::Var gradient = add_gradient(builder_, *parameter);
      send(factor.variable(), 0, Phase::kClip, owner, Phase::kUpdate);
      into(body(owner, Phase::kUpdate)).call_in_place("aten::mul_.Tensor", {gradient, factor});
    }
    return total.variable();
  }

  StepRequirements& requirements_;
  const pb::PipelineOptions& options_;
  const pb::Optimizer& optimizer_;
  const Owners& owners_;
  const Layout& layout_;
  /// All ranks number the variables alike.
  pb::RankProgram common_;
  ir::Builder builder_;
  /// Each task's rank and body.
  std::map<int64_t, std::pair<int, pb::Body>> bodies_;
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

void add_checks(std::vector<pb::RankProgram>& programs, const StepRequirements& requirements,
                int replicas, const Owners& owners, const Layout& layout) {
  std::vector<ir::Builder> builders;
  builders.reserve(programs.size());
  for (pb::RankProgram& program : programs) builders.emplace_back(*program.mutable_variables());
  // The check goes into the last task that changes the stage's gradients.
  auto body_for = [&](int stage) -> pb::Body& {
    const int rank = layout.rank_of[stage];
    const Phase last = layout.deferring.contains(stage) ? Phase::kWeights : Phase::kBackward;
    const int64_t task = replicas > 1 ? reduce_task(rank) : task_id(stage, last);
    auto& bodies = *programs[rank].mutable_bodies();
    const auto known = std::ranges::find(bodies, task, &pb::Body::task);
    pb::Body& body = known != bodies.end() ? *known : *bodies.Add();
    body.set_task(task);
    return body;
  };
  for (const auto& [name, parameter] : requirements.trained) {
    const int owner = owners.at(name);
    body_for(owner).add_finite(add_gradient(builders[layout.rank_of[owner]], parameter));
  }
  for (const auto& [name, stages] : requirements.partial_sums) {
    for (const int stage : stages) {
      body_for(stage).add_finite(
          add_sum_of_stage(builders[layout.rank_of[stage]], requirements.trained.at(name), stage));
    }
  }
  if (!requirements.counts) return;
  ir::Builder& builder = builders[layout.rank_of[0]];
  const ir::Var total = builder.named(kTotalCount, pb::Variable::STATE, float64_scalar());
  const ir::Var inverse = builder.named("1 / count", pb::Variable::TEMPORARY, float64_scalar());
  pb::Body& body = body_for(0);
  builder.into(*body.mutable_ops()).call("aten::reciprocal", {total}, {inverse});
  body.add_finite(inverse);
}

std::vector<pb::RankProgram> step_programs(StepRequirements& requirements,
                                           const pb::PipelineOptions& options,
                                           const pb::Optimizer& optimizer, const Owners& owners,
                                           const Layout& layout) {
  return StepWriter(requirements, options, optimizer, owners, layout).write();
}

}  // namespace tugline
