#include "runtime/train/planner.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/base/error.h"
#include "runtime/compiler/cost/forecast.h"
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
// It is empty. With it, a replica that has fewer pieces than the first runs the same graph.
constexpr int kIdleProgram = -1;

bool has_count(const std::vector<std::string>& fetch_names) {
  return std::ranges::count(fetch_names, "loss_sum") > 0;
}

/// Replicas reduce a gradient before the commit, and an edited graph may lack the tasks for this.
bool sums_apart(const pb::PipelineOptions& options) {
  auto shares = [](const pb::Task& task) { return task.part().starts_with("share."); };
  return options.replicas() == 1 &&
         (!options.has_edited() || std::ranges::any_of(options.edited().tasks(), shares));
}

/// A link takes only the host's memory.
at::Tensor on_host(const at::Tensor& tensor) { return moved_to(c10::kCPU, tensor); }

void drop_idle(RankCommands& commands) {
  std::erase_if(commands, [](const RankCommand& order) {
    return order.command.action_case() == pb::Command::ACTION_NOT_SET;
  });
}

}  // namespace

Planner::Planner(pb::PipelineOptions options) : options_(std::move(options)) {
  options_.set_replicas(std::max(options_.replicas(), 1));
  if (options_.replicas() > 1 && options_.has_edited()) {
    throw Error(pb::Failure::CONFIG,
                "an edited graph names its own ranks, and cannot have replicas");
  }
  options_.set_micro_batches(static_cast<int>(most_pieces(options_.micro_batches())));
}

size_t Planner::most_pieces(size_t pieces) const {
  return share_of(pieces, 0, options_.replicas()).count;
}

std::vector<int> Planner::first_ranks(size_t pieces) const {
  std::vector<int> ranks;
  for (int replica = 0; replica < options_.replicas(); ++replica) {
    ranks.insert(ranks.end(), share_of(pieces, replica, options_.replicas()).count,
                 replica * options_.ranks());
  }
  return ranks;
}

RankCommands Planner::to_all() const {
  const int ranks = options_.ranks() * options_.replicas();
  RankCommands commands(ranks);
  for (int rank = 0; rank < ranks; ++rank) commands[rank].rank = rank;
  return commands;
}

RankCommands Planner::in_all_replicas(RankCommands commands) const {
  for (int rank = options_.ranks(); rank < std::ssize(commands); ++rank) {
    commands[rank] = commands[rank % options_.ranks()];
    commands[rank].rank = rank;
  }
  drop_idle(commands);
  return commands;
}

void Planner::install(int id, std::vector<pb::RankProgram> parts, RankCommands& commands) const {
  for (pb::RankProgram& part : parts) part.set_fast(options_.fast());
  for (RankCommand& order : commands) {
    (*order.command.mutable_install()->mutable_programs())[id] =
        in_replica(parts[order.rank % options_.ranks()], order.rank / options_.ranks());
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
  run_passes(PassPhase::kOptimize, program,
             {.fast = options_.fast(),
              .device = options_.on_gpus() ? c10::kCUDA : c10::kCPU,
              .spans_tasks = true,
              .partial_gradient_sums = sums_apart(options_)});
  const Layout layout = layout_ ? *layout_ : choose_layout(program, options_);
  Placement placement =
      place(program, cuts_for(program, options_, layout, owners_), layout, owners_);
  placement.needs.counts = counts;
  layout_ = layout;
  if (!placement.needs.trained.empty() || latest_.needs.trained.empty()) latest_ = placement;

  Planned planned{++last_id_, {}, {}};
  for (const pb::Variable& variable : program.variables()) {
    const std::string& name = variable.name();
    if (variable.kind() != pb::Variable::STATE || !owners_.contains(name)) continue;
    if (name == kTotalCount) continue;
    planned.state.push_back(name);
    if (placement.needs.trained.contains(name) || placement.needs.written.contains(name)) {
      planned.changing.push_back(name);
    }
  }
  const pb::Variable& loss_weight = program.variables(*program.feeds().rbegin());
  programs_[planned.id] = {std::move(placement.needs), parse_dtype(loss_weight.dtype()), names,
                           placement.fetch_ranks};
  commands = to_all();
  install(planned.id, std::move(placement.programs), commands);
  return planned;
}

RankCommands Planner::drop_program(int id) {
  programs_.erase(id);
  RankCommands commands = to_all();
  for (RankCommand& order : commands) order.command.mutable_install()->add_dropped_programs(id);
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
    RankCommand& order = commands[rank_of(names[i])];
    order.command.mutable_store()->add_names(names[i]);
    if (!order.bundle) order.bundle = make_bundle({});
    const bool stays_here = order.rank == 0 && options_.replicas() == 1;
    order.bundle->tensors.push_back(stays_here ? tensors.at(i) : on_host(tensors.at(i)));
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
    commands.at(replica * options_.ranks() + rank_of(name))
        .command.mutable_fetch()
        ->add_names(name);
  }
  drop_idle(commands);
  return commands;
}

pb::TaskGraph Planner::graph_for(int micro_batches, const Dependencies& dependencies) const {
  pb::TaskGraph graph = pipeline_graph(*layout_, micro_batches, dependencies);
  if (options_.has_edited()) graph = apply_edits(graph, options_.edited(), dependencies);
  return graph;
}

pb::CostEstimate Planner::forecast(std::optional<int> pieces) const {
  TUGLINE_CHECK(layout_.has_value(), "there is no program to forecast");
  StepNeeds needs = latest_.needs;
  std::vector<pb::RankProgram> programs =
      step_programs(needs, options_, optimizer_, owners_, *layout_);
  programs.insert(programs.end(), latest_.programs.begin(), latest_.programs.end());
  const pb::TaskGraph graph = checked_graph(
      graph_for(pieces ? static_cast<int>(most_pieces(*pieces)) : options_.micro_batches(),
                needs.dependencies),
      options_.ranks());
  pb::CostEstimate expected =
      tugline::forecast(graph, options_.ranks(), programs, processor_of(options_));
  if (!options_.has_edited()) expected.set_schedule(pb::Schedule_Name(layout_->schedule));
  expected.set_replicas(options_.replicas());
  return expected;
}

RankCommands Planner::prepare_step(const std::vector<MicroBatch>& pieces) {
  StepShape shape{{}, most_pieces(pieces.size())};
  for (const MicroBatch& piece : pieces) shape.first.insert(piece.program);
  if (shape == prepared_) return {};

  StepNeeds needs;
  for (const int id : shape.first) {
    needs.merge(programs_.at(id).needs);
    if (has_count(programs_.at(id).fetch_names) ==
        has_count(programs_.at(pieces[0].program).fetch_names))
      continue;
    throw Error(pb::Failure::CONFIG, "loss_fn returns a count for only some of the step's pieces");
  }
  RankCommands commands = to_all();
  std::vector<pb::RankProgram> parts =
      step_programs(needs, options_, optimizer_, owners_, *layout_);
  add_checks(parts, needs, options_.replicas(), owners_, *layout_);
  install(kStepProgram, std::move(parts), commands);
  pb::TaskGraph graph = graph_for(static_cast<int>(shape.second), needs.dependencies);
  if (options_.replicas() > 1) {
    install(kIdleProgram, std::vector<pb::RankProgram>(options_.ranks()), commands);
    graph = replica_graph(graph, options_.ranks(), options_.replicas());
  }
  graph = checked_graph(std::move(graph), static_cast<int>(commands.size()));
  for (RankCommand& order : commands) *order.command.mutable_install()->mutable_graph() = graph;
  prepared_ = std::move(shape);
  return commands;
}

pb::Run Planner::run_of(const std::vector<MicroBatch>& pieces, int replica,
                        uint64_t steps_done) const {
  pb::Run run;
  auto add_scope = [&](int program, size_t piece) {
    run.add_programs(program);
    if (options_.replicas() > 1) run.add_micro_batches(piece);
  };
  const auto [first, count] = share_of(pieces.size(), replica, options_.replicas());
  for (size_t i = first; i < first + count; ++i) add_scope(pieces[i].program, i);
  for (size_t i = count; i < most_pieces(pieces.size()); ++i) add_scope(kIdleProgram, 0);
  add_scope(kStepProgram, pieces.size());
  run.set_seed(options_.seed());
  run.set_step(steps_done);
  // A rank's own Sink follows all its tasks, unless the user has added some.
  run.set_awaits_finish(options_.has_edited());
  *run.mutable_settings() = current_kernel_settings();
  return run;
}

RankCommands Planner::step(const std::vector<MicroBatch>& pieces, const Batches& batches,
                           const at::Tensor& hyperparameters, uint64_t steps_done) const {
  int64_t total_rows = 0;
  std::vector<int> sharers(batches.size());
  for (const MicroBatch& piece : pieces) {
    total_rows += piece.rows;
    ++sharers.at(piece.batch);
  }

  RankCommands commands = to_all();
  for (RankCommand& order : commands) {
    *order.command.mutable_run() = run_of(pieces, order.rank / options_.ranks(), steps_done);
    order.bundle = make_bundle({});
  }

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<int> firsts = first_ranks(pieces.size());
  std::map<std::pair<int, int64_t>, at::Tensor> weights;
  std::vector<int64_t> rows_taken(batches.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    const auto& [program, rows, batch] = pieces[i];
    const int rank = firsts[i] + layout_->rank_of[0];
    std::vector<at::Tensor>& feeds = commands[rank].bundle->tensors;
    int64_t& first_row = rows_taken.at(batch);
    for (const at::Tensor& tensor : batches[batch]) {
      const bool is_whole = tensor.dim() == 0 || sharers[batch] == 1;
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
  for (RankCommand& order : commands) order.bundle->tensors.push_back(hyperparameters);
  return commands;
}

StepResult Planner::result(const std::vector<MicroBatch>& pieces,
                           const std::vector<BundlePtr>& answers) const {
  std::vector<size_t> taken(answers.size());
  std::vector<MicroBatchResult> results;
  results.reserve(pieces.size());
  const std::vector<int> firsts = first_ranks(pieces.size());
  for (size_t i = 0; i < pieces.size(); ++i) {
    const Installed& program = programs_.at(pieces[i].program);
    results.push_back({pieces[i].rows, program.fetch_names, {}});
    for (const int rank : program.fetch_ranks) {
      const int from = firsts[i] + rank;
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
