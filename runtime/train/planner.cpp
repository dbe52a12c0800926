#include "runtime/train/planner.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/base/error.h"
#include "runtime/compiler/cost/estimate.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/planner/choose_layout.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/schedule/deadlock.h"
#include "runtime/schedule/graph_edits.h"
#include "runtime/schedule/replica_graph.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/train/replicas.h"
#include "runtime/train/step_program.h"

namespace tugline {
namespace {

constexpr int kStepProgram = 0;
// An empty program pads a replica that has fewer micro-batches, so that all run the same graph.
constexpr int kIdleProgram = -1;

bool has_count(const std::vector<std::string>& fetch_names) {
  return std::ranges::count(fetch_names, "loss_sum") > 0;
}

/// Replicas all-reduce a gradient before the commit, and an edited graph may lack `share` tasks.
bool allows_partial_sums(const pb::PipelineOptions& options) {
  auto shares = [](const pb::Task& task) { return task.part().starts_with("share."); };
  return options.replicas() == 1 &&
         (!options.has_edited() || std::ranges::any_of(options.edited().tasks(), shares));
}

/// A link can send only host memory.
at::Tensor on_host(const at::Tensor& tensor) { return moved_to(c10::kCPU, tensor); }

void drop_idle(RankCommands& commands) {
  std::erase_if(commands, [](const RankCommand& each) {
    return each.command.action_case() == pb::Command::ACTION_NOT_SET;
  });
}

}  // namespace

Planner::Planner(pb::PipelineOptions options) : options_(std::move(options)) {
  options_.set_replicas(std::max(options_.replicas(), 1));
  if (options_.replicas() > 1 && options_.has_edited()) {
    throw Error(pb::Failure::CONFIG,
                "an edited graph names its own ranks, and cannot have replicas");
  }
  options_.set_micro_batches(most_in_a_replica(options_.micro_batches()));
}

ir::Range Planner::shard_of(size_t micro_batches, int replica) const {
  return ir::even_shard(static_cast<int64_t>(micro_batches), mesh().replicas, replica);
}

int Planner::most_in_a_replica(size_t micro_batches) const {
  return static_cast<int>(shard_of(micro_batches, 0).second);
}

std::vector<int> Planner::replicas_of(size_t micro_batches) const {
  std::vector<int> replicas;
  for (int replica = 0; replica < mesh().replicas; ++replica)
    replicas.resize(shard_of(micro_batches, replica).second, replica);
  return replicas;
}

RankCommands Planner::to_all() const {
  RankCommands commands(mesh().ranks());
  for (int rank = 0; rank < mesh().ranks(); ++rank) commands[rank].rank = rank;
  return commands;
}

RankCommands Planner::in_all_replicas(RankCommands commands) const {
  for (int rank = mesh().rank({.replica = 1}); rank < mesh().ranks(); ++rank) {
    commands[rank] = commands[mesh().coordinate(rank).stage];
    commands[rank].rank = rank;
  }
  drop_idle(commands);
  return commands;
}

void Planner::install(int id, std::vector<pb::RankProgram> parts, RankCommands& commands) const {
  for (pb::RankProgram& part : parts) part.set_fast(options_.fast());
  for (RankCommand& each : commands) {
    const DeviceMesh::Coordinate at = mesh().coordinate(each.rank);
    (*each.command.mutable_install()->mutable_programs())[id] =
        in_replica(parts[at.stage], at.replica);
  }
}

Planner::Planned Planner::add_program(pb::Program program, RankCommands& commands) {
  const std::vector<std::string> names(program.fetch_names().begin(), program.fetch_names().end());
  const bool counts =
      has_count(names) && std::ranges::count(program.ops(), pb::BACKWARD, &pb::Op::role) > 0;
  if (counts) {
    add_up_counts(program, program.fetches(static_cast<int>(std::ranges::find(names, "count") -
                                                            names.begin())));
  }
  record_presences(program);
  run_passes(PassPhase::kOptimize, program,
             {.fast = options_.fast(),
              .device = options_.on_gpus() ? c10::kCUDA : c10::kCPU,
              .spans_tasks = true,
              .partial_gradient_sums = allows_partial_sums(options_)});
  const Layout layout = layout_ ? *layout_ : choose_layout(program, options_);
  TrainingStages stages =
      split_for_training(program, cuts_for(program, options_, layout, owners_), layout, owners_);
  stages.requirements.counts = counts;
  layout_ = layout;
  if (!stages.requirements.trained.empty() || latest_.requirements.trained.empty())
    latest_ = stages;

  Planned planned{++last_id_, {}, {}};
  for (const pb::Variable& variable : program.variables()) {
    const std::string& name = variable.name();
    if (variable.kind() != pb::Variable::STATE || !owners_.contains(name)) continue;
    if (name == kTotalCount) continue;
    planned.state.push_back(name);
    if (stages.requirements.trained.contains(name) || stages.requirements.written.contains(name)) {
      planned.changing.push_back(name);
    }
  }
  const pb::Variable& loss_weight = program.variables(*program.feeds().rbegin());
  programs_[planned.id] = {std::move(stages.requirements), parse_dtype(loss_weight.dtype()), names,
                           stages.fetch_ranks};
  commands = to_all();
  install(planned.id, std::move(stages.programs), commands);
  return planned;
}

RankCommands Planner::drop_program(int id) {
  programs_.erase(id);
  RankCommands commands = to_all();
  for (RankCommand& each : commands) each.command.mutable_install()->add_dropped_programs(id);
  return commands;
}

void Planner::set_optimizer(pb::Optimizer optimizer) {
  optimizer_ = std::move(optimizer);
  forget_step();
}

void Planner::use_one_rank() {
  options_.set_ranks(1);
  options_.set_micro_batches(1);
  layout_.reset();
  owners_.clear();
  programs_.clear();
  latest_ = {};
  forget_step();
}

int Planner::rank_of(const std::string& name) const {
  auto owner = owners_.find(name);
  if (owner == owners_.end()) owner = owners_.find(name.substr(0, name.rfind('@')));
  TUGLINE_CHECK(owner != owners_.end(), "no stage owns '", name, "'");
  return layout_->rank_of[owner->second];
}

RankCommands Planner::store(const std::vector<std::string>& names,
                            const std::vector<at::Tensor>& tensors, bool shared) const {
  RankCommands commands = to_all();
  for (size_t i = 0; i < names.size(); ++i) {
    RankCommand& each = commands[rank_of(names[i])];
    each.command.mutable_store()->add_names(names[i]);
    if (!each.bundle) each.bundle = make_bundle({});
    const bool stays_here = each.rank == 0 && options_.replicas() == 1;
    each.bundle->tensors.push_back(stays_here ? tensors.at(i) : on_host(tensors.at(i)));
  }
  commands = in_all_replicas(std::move(commands));
  if (!commands.empty() && commands[0].rank == 0)
    commands[0].command.mutable_store()->set_shared(shared);
  return commands;
}

RankCommands Planner::load(const pb::Load& load) const {
  RankCommands commands = to_all();
  for (const pb::StoredTensor& stored : load.tensors()) {
    *commands[rank_of(stored.name())].command.mutable_load()->add_tensors() = stored;
  }
  return in_all_replicas(std::move(commands));
}

RankCommands Planner::fetch(const std::vector<std::string>& names, int replica) const {
  RankCommands commands = to_all();
  for (const std::string& name : names) {
    commands.at(mesh().rank({replica, rank_of(name)})).command.mutable_fetch()->add_names(name);
  }
  drop_idle(commands);
  return commands;
}

pb::TaskGraph Planner::graph_for(int micro_batches, const Dependencies& dependencies) const {
  pb::TaskGraph graph = pipeline_graph(*layout_, micro_batches, dependencies);
  if (options_.has_edited()) graph = apply_edits(graph, options_.edited(), dependencies);
  return graph;
}

pb::CostEstimate Planner::estimate(std::optional<int> micro_batches) const {
  TUGLINE_CHECK(layout_.has_value(), "there is no program to estimate");
  StepRequirements requirements = latest_.requirements;
  std::vector<pb::RankProgram> programs =
      step_programs(requirements, options_, optimizer_, owners_, *layout_);
  programs.insert(programs.end(), latest_.programs.begin(), latest_.programs.end());
  const pb::TaskGraph graph = checked_graph(
      graph_for(micro_batches ? most_in_a_replica(*micro_batches) : options_.micro_batches(),
                requirements.dependencies),
      options_.ranks());
  pb::CostEstimate expected =
      estimate_cost(graph, options_.ranks(), programs, processor_of(options_));
  if (!options_.has_edited()) expected.set_schedule(pb::Schedule_Name(layout_->schedule));
  expected.set_replicas(options_.replicas());
  return expected;
}

RankCommands Planner::prepare_step(const std::vector<MicroBatch>& micro_batches) {
  StepShape shape{{}, most_in_a_replica(micro_batches.size())};
  for (const MicroBatch& micro_batch : micro_batches) shape.first.insert(micro_batch.program);
  if (shape == prepared_) return {};

  StepRequirements requirements;
  for (const int id : shape.first) {
    requirements.merge(programs_.at(id).requirements);
    if (has_count(programs_.at(id).fetch_names) ==
        has_count(programs_.at(micro_batches[0].program).fetch_names))
      continue;
    throw Error(pb::Failure::CONFIG,
                "loss_fn returns a count for only some of the step's micro-batches");
  }
  RankCommands commands = to_all();
  std::vector<pb::RankProgram> parts =
      step_programs(requirements, options_, optimizer_, owners_, *layout_);
  add_checks(parts, requirements, options_.replicas(), owners_, *layout_);
  install(kStepProgram, std::move(parts), commands);
  pb::TaskGraph graph = graph_for(shape.second, requirements.dependencies);
  if (options_.replicas() > 1) {
    install(kIdleProgram, std::vector<pb::RankProgram>(options_.ranks()), commands);
    graph = replica_graph(graph, mesh());
  }
  graph = checked_graph(std::move(graph), static_cast<int>(commands.size()));
  for (RankCommand& each : commands) *each.command.mutable_install()->mutable_graph() = graph;
  prepared_ = std::move(shape);
  requirements_ = std::make_shared<StepRequirements>(std::move(requirements));
  return commands;
}

pb::Run Planner::run_of(const std::vector<MicroBatch>& micro_batches, int replica,
                        uint64_t steps_done) const {
  pb::Run run;
  auto add_scope = [&](int program, size_t index) {
    run.add_programs(program);
    if (options_.replicas() > 1) run.add_micro_batches(index);
  };
  const auto [begin, end] = shard_of(micro_batches.size(), replica);
  for (int64_t i = begin; i < end; ++i) add_scope(micro_batches[i].program, i);
  for (int64_t i = end - begin; i < most_in_a_replica(micro_batches.size()); ++i)
    add_scope(kIdleProgram, 0);
  add_scope(kStepProgram, micro_batches.size());
  run.set_seed(options_.seed());
  run.set_step(steps_done);
  // A rank's own Sink follows all its tasks, unless the user has added some.
  run.set_awaits_finish(options_.has_edited());
  *run.mutable_settings() = current_kernel_settings();
  return run;
}

RankCommands Planner::step(const std::vector<MicroBatch>& micro_batches, const Batches& batches,
                           at::TensorList hyperparameters, uint64_t steps_done) const {
  int64_t total_rows = 0;
  std::vector<int> uses(batches.size());
  for (const MicroBatch& micro_batch : micro_batches) {
    total_rows += micro_batch.rows;
    ++uses.at(micro_batch.batch);
  }

  RankCommands commands = to_all();
  for (RankCommand& each : commands) {
    *each.command.mutable_run() =
        run_of(micro_batches, mesh().coordinate(each.rank).replica, steps_done);
    each.bundle = make_bundle({});
  }

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<int> replicas = replicas_of(micro_batches.size());
  std::map<std::pair<int, int64_t>, at::Tensor> weights;
  std::vector<int64_t> rows_taken(batches.size());
  for (size_t i = 0; i < micro_batches.size(); ++i) {
    const auto& [program, rows, batch] = micro_batches[i];
    const int rank = mesh().rank({replicas[i], layout_->rank_of[0]});
    std::vector<at::Tensor>& feeds = commands[rank].bundle->tensors;
    int64_t& first_row = rows_taken.at(batch);
    for (const at::Tensor& tensor : batches[batch]) {
      const bool is_whole = tensor.dim() == 0 || uses[batch] == 1;
      feeds.push_back(is_whole ? tensor : tensor.slice(0, first_row, first_row + rows));
      if (rank != 0) feeds.back() = on_host(feeds.back());
    }
    at::Tensor& weight = weights[{program, rows}];
    if (!weight.defined()) {
      weight = at::scalar_tensor(static_cast<double>(rows) / static_cast<double>(total_rows),
                                 programs_.at(program).weight_dtype);
    }
    feeds.push_back(weight);
    first_row += rows;
  }
  for (RankCommand& each : commands)
    std::ranges::copy(hyperparameters, std::back_inserter(each.bundle->tensors));
  return commands;
}

StepResult Planner::result(const std::vector<MicroBatch>& micro_batches,
                           const std::vector<BundlePtr>& answers) const {
  std::vector<size_t> taken(answers.size());
  std::vector<MicroBatchResult> results;
  results.reserve(micro_batches.size());
  const std::vector<int> replicas = replicas_of(micro_batches.size());
  for (size_t i = 0; i < micro_batches.size(); ++i) {
    const Installed& program = programs_.at(micro_batches[i].program);
    results.push_back({micro_batches[i].rows, program.fetch_names, {}});
    for (const int rank : program.fetch_ranks) {
      const int from = mesh().rank({replicas[i], rank});
      results.back().values.push_back(answers[from]->tensors.at(taken[from]++));
    }
  }
  StepResult result = combine(results);
  const int rank = layout_->rank_of[0];
  if (answers[rank] && taken[rank] < answers[rank]->tensors.size()) {
    result.metrics["grad_norm"] = answers[rank]->tensors.back().item<double>();
  }
  return result;
}

}  // namespace tugline
