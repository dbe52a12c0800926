#include "runtime/train/planner.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/base/error.h"
#include "runtime/compiler/cost/estimate.h"
#include "runtime/compiler/cost/memory.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/planner/choose_layout.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/schedule/deadlock.h"
#include "runtime/schedule/graph_edits.h"
#include "runtime/schedule/replica_graph.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/train/buckets.h"
#include "runtime/train/weight_casts.h"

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

/// Returns the replica that runs each micro-batch.
std::vector<int> replicas_of(const std::vector<std::vector<size_t>>& shares) {
  std::vector<int> replicas;
  for (int replica = 0; replica < std::ssize(shares); ++replica) {
    for (const size_t i : shares[replica]) {
      replicas.resize(std::max(replicas.size(), i + 1));
      replicas[i] = replica;
    }
  }
  return replicas;
}

void drop_idle(RankCommands& commands) {
  std::erase_if(commands, [](const RankCommand& each) {
    return each.command.action_case() == pb::Command::ACTION_NOT_SET;
  });
}

}  // namespace

Planner::Planner(pb::PipelineOptions options) : options_(std::move(options)), placement_(options_) {
  options_.set_replicas(mesh().replicas);
  if (mesh().ranks() > mesh().stages && options_.has_edited()) {
    throw Error(pb::Failure::CONFIG,
                "an edited graph names its own ranks, and cannot have replicas or tensor_parallel");
  }
  options_.set_micro_batches(most_in_a_replica(options_.micro_batches()));
}

int Planner::most_in_a_replica(size_t micro_batches) const {
  return (static_cast<int>(micro_batches) + mesh().replicas - 1) / mesh().replicas;
}

Planner::Shares Planner::shares_of(const std::vector<MicroBatch>& micro_batches) const {
  Shares shares(mesh().replicas);
  const auto count = std::ssize(micro_batches);
  if (options_.fast()) {
    for (int replica = 0; replica < mesh().replicas; ++replica) {
      const auto [begin, end] = ir::even_shard(count, mesh().replicas, replica);
      for (int64_t i = begin; i < end; ++i) shares[replica].push_back(i);
    }
    return shares;
  }
  // The replicas' gradients are added in rank order, which is then that of the micro-batches.
  const bool is_sequential = std::ranges::any_of(micro_batches, [&](const MicroBatch& each) {
    return programs_.at(each.program).needs[0].uses.is_sequential;
  });
  for (int64_t i = 0; i < count; ++i) shares[is_sequential ? 0 : i % mesh().replicas].push_back(i);
  return shares;
}

RankCommands Planner::to_all() const {
  RankCommands commands(mesh().ranks());
  for (int rank = 0; rank < mesh().ranks(); ++rank) commands[rank].rank = rank;
  return commands;
}

void Planner::install(int id, const std::vector<pb::RankProgram>& parts,
                      DeviceMesh::Coordinate copy, RankCommands& commands) const {
  for (copy.stage = 0; copy.stage < mesh().stages; ++copy.stage) {
    pb::Install& install = *commands[mesh().rank(copy)].command.mutable_install();
    pb::RankProgram& program = (*install.mutable_programs())[id];
    program = in_copy(parts[copy.stage], mesh(), copy);
    program.set_fast(options_.fast());
  }
}

Planner::Planned Planner::add_program(pb::Program program, RankCommands& commands,
                                      std::optional<int> id) {
  const std::vector<std::string> names(program.fetch_names().begin(), program.fetch_names().end());
  const bool counts =
      has_count(names) && std::ranges::count(program.ops(), pb::BACKWARD, &pb::Op::role) > 0;
  if (counts) {
    add_up_counts(program, program.fetches(static_cast<int>(std::ranges::find(names, "count") -
                                                            names.begin())));
  }
  record_presences(program);
  std::vector<pb::Program> shards = placement_.shard_tensors(std::move(program));
  for (pb::Program& shard : shards) {
    run_passes(PassPhase::kOptimize, shard,
               {.fast = options_.fast(),
                .device = options_.on_gpus() ? c10::kCUDA : c10::kCPU,
                .spans_tasks = true,
                .partial_gradient_sums = allows_partial_sums(options_)});
  }
  const pb::Program& first = shards[0];
  std::vector<TrainingStages> splits =
      layout_ ? split(shards, *layout_, counts) : split_first(shards, counts);

  Planned planned{id ? *id : ++last_id_, {}, {}};
  const StepRequirements& requirements = splits[0].requirements;
  for (const pb::Variable& variable : first.variables()) {
    const std::string& name = variable.name();
    if (variable.kind() != pb::Variable::STATE || !owners_.contains(name)) continue;
    if (name == kTotalCount) continue;
    planned.state.push_back(name);
    if (requirements.trained.contains(name) || requirements.written.contains(name))
      planned.changing.push_back(name);
  }
  const pb::Variable& loss_weight = first.variables(*first.feeds().rbegin());
  Installed installed{{}, parse_dtype(loss_weight.dtype()), names, splits[0].fetch_ranks};
  commands = to_all();
  for (int tensor = 0; tensor < mesh().tensor; ++tensor) {
    TrainingStages& stages = splits[tensor];
    ReplicaUses uses = place_weights(stages);
    installed.needs.push_back({stages.requirements, std::move(uses)});
    for (int replica = 0; replica < mesh().replicas; ++replica)
      install(planned.id, stages.programs, {.replica = replica, .tensor = tensor}, commands);
  }
  if (!requirements.trained.empty() || latest_.requirements.trained.empty()) {
    latest_ = std::move(splits[0]);
    latest_uses_ = installed.needs[0].uses;
  }
  programs_[planned.id] = std::move(installed);
  return planned;
}

std::vector<TrainingStages> Planner::split(const std::vector<pb::Program>& shards, Layout layout,
                                           bool counts) {
  const pb::Program& first = shards[0];
  const Cuts cuts = cuts_for(first, options_, layout, owners_);
  std::vector<TrainingStages> splits(shards.size());
  auto split_one = [&](const Layout& trial, size_t tensor) {
    splits[tensor] = split_for_training(shards[tensor], cuts, trial, owners_);
    splits[tensor].requirements.counts = counts;
  };
  for (size_t tensor = 0; tensor < shards.size(); ++tensor) split_one(layout, tensor);
  layout_ = layout;
  placement_.shard_rows(
      first, [&](const std::string& name) { return owners_.contains(name) ? rank_of(name) : -1; });
  if (options_.recompute() || !may_exceed_memory(first)) return splits;

  bool has_tried = false;
  layout = fit_recomputation(layout, memory_of(splits[0]), options_.memory_bytes(),
                             [&](const Layout& trial) {
                               has_tried = true;
                               split_one(trial, 0);
                               return memory_of(splits[0]);
                             });
  for (size_t tensor = 0; has_tried && tensor < shards.size(); ++tensor) split_one(layout, tensor);
  return splits;
}

std::vector<TrainingStages> Planner::split_first(const std::vector<pb::Program>& shards,
                                                 bool counts) {
  Layout layout = choose_layout(shards[0], options_);
  if (mesh().stages == 1 || !options_.split().empty() || !may_exceed_memory(shards[0]))
    return split(shards, layout, counts);
  auto attempt = [&, unplaced = placement_](double weight_of_state) {
    owners_.clear();
    placement_ = unplaced;
    layout.weight_of_state = weight_of_state;
    return split(shards, layout, counts);
  };
  // An embedding takes much memory and little time, so the fastest cuts may not fit.
  std::map<int64_t, double> by_peak;
  for (const double weight_of_state : {0.0, 0.5, 0.75, 1.0}) {
    std::vector<TrainingStages> splits = attempt(weight_of_state);
    const int64_t peak = std::ranges::max(memory_of(splits[0]).peak_bytes);
    if (peak <= options_.memory_bytes()) return splits;
    by_peak.emplace(peak, weight_of_state);
  }
  return attempt(by_peak.begin()->second);
}

ReplicaUses Planner::place_weights(TrainingStages& stages) const {
  // A whole copy would take more memory than dividing the weights saves.
  if (mesh().replicas == 1 || !options_.shard_weights()) hoist_weight_casts(stages);
  ReplicaUses uses;
  for (int rank = 0; rank < mesh().stages && mesh().replicas > 1; ++rank) {
    auto is_own = [&](const std::string& name) {
      return owners_.contains(name) && rank_of(name) == rank;
    };
    shard_over_replicas(stages.programs[rank], placement_, !options_.fast(), is_own, uses);
  }
  return uses;
}

bool Planner::may_exceed_memory(const pb::Program& program) const {
  return options_.memory_bytes() > 0 && !options_.has_edited() &&
         std::ranges::count(program.ops(), pb::BACKWARD, &pb::Op::role) > 0 &&
         peak_bound(program, options_.micro_batches()) > options_.memory_bytes();
}

CompiledMemory Planner::memory_of(TrainingStages stages) const {
  const ReplicaUses uses = place_weights(stages);
  const pb::CostEstimate expected = estimate(stages, uses, options_.micro_batches());
  CompiledMemory memory{stages.saved_bytes, {}};
  for (const auto& rank : expected.ranks()) memory.peak_bytes.push_back(rank.peak_bytes());
  return memory;
}

RankCommands Planner::drop_program(int id) {
  programs_.erase(id);
  RankCommands commands = to_all();
  for (RankCommand& each : commands) each.command.mutable_install()->add_dropped_programs(id);
  return commands;
}

void Planner::set_optimizer(pb::Optimizer optimizer) {
  optimizer_ = std::move(optimizer);
  placement_.set_optimizer(optimizer_);
  forget_step();
}

void Planner::lay_out(const pb::PipelineOptions& options) {
  Planner next(options);
  next.set_seed(seed());
  next.set_optimizer(std::move(optimizer_));
  next.last_id_ = last_id_;
  *this = std::move(next);
}

int Planner::rank_of(const std::string& name) const {
  auto owner = owners_.find(name);
  if (owner == owners_.end()) owner = owners_.find(name.substr(0, name.rfind('@')));
  TUGLINE_CHECK(owner != owners_.end(), "no stage owns '", name, "'");
  return layout_->rank_of[owner->second];
}

bool Planner::is_whole_on_rank_0(const std::string& name) const {
  return rank_of(name) == 0 && !placement_.is_sliced(name) && !placement_.divides_weights(name);
}

RankCommands Planner::store(const std::vector<std::string>& names,
                            const std::vector<at::Tensor>& tensors, bool shared) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  RankCommands commands = to_all();
  for (size_t i = 0; i < names.size(); ++i) {
    const at::Tensor& tensor = tensors.at(i);
    if (tensor.defined()) placement_.resize(names[i], tensor.sizes());
    const std::vector<StatePart> parts = placement_.copies_of(names[i], rank_of(names[i]));
    const at::Tensor for_links = parts.back().rank == 0 ? tensor : on_host(tensor);
    for (const StatePart& part : parts) {
      RankCommand& each = commands[part.rank];
      each.command.mutable_store()->add_names(names[i]);
      if (!each.bundle) each.bundle = make_bundle({});
      each.bundle->tensors.push_back(tensor.defined() ? part.of(for_links) : tensor);
    }
  }
  if (commands[0].command.has_store()) commands[0].command.mutable_store()->set_shared(shared);
  drop_idle(commands);
  return commands;
}

RankCommands Planner::load(const pb::Load& load) const {
  RankCommands commands = to_all();
  for (const pb::StoredTensor& stored : load.tensors()) {
    for (const StatePart& part : placement_.copies_of(stored.name(), rank_of(stored.name()))) {
      pb::StoredTensor& own = *commands[part.rank].command.mutable_load()->add_tensors() = stored;
      if (part.slice) *own.mutable_slice() = *part.slice;
      if (!part.rows) continue;
      own.mutable_rows()->set_begin(part.rows->first);
      own.mutable_rows()->set_end(part.rows->second);
    }
  }
  drop_idle(commands);
  return commands;
}

std::vector<TiledState> Planner::tiles_of(const std::vector<std::string>& names,
                                          int replica) const {
  std::vector<TiledState> tiles;
  tiles.reserve(names.size());
  for (const std::string& name : names)
    tiles.push_back(placement_.tiles_of(name, rank_of(name), replica));
  return tiles;
}

pb::TaskGraph Planner::graph_for(int micro_batches, const Dependencies& dependencies) const {
  pb::TaskGraph graph = pipeline_graph(*layout_, micro_batches, dependencies);
  if (options_.has_edited()) graph = apply_edits(graph, options_.edited(), dependencies);
  return graph;
}

pb::CostEstimate Planner::estimate(std::optional<int> micro_batches) const {
  TUGLINE_CHECK(layout_.has_value(), "there is no program to estimate");
  return estimate(latest_, latest_uses_,
                  micro_batches ? most_in_a_replica(*micro_batches) : options_.micro_batches());
}

std::set<int> Planner::fuller_replicas(const StepRequirements& requirements,
                                       const pb::CostEstimate& first) const {
  // An estimate takes long for a large model, so a difference below this share is ignored.
  constexpr double kNegligible = 1e-4;
  std::vector owned(mesh().stages, std::vector<int64_t>(mesh().replicas));
  for (const auto& [name, parameter] : requirements.trained) {
    const RowSharding* rows = placement_.rows_of(name);
    if (rows != nullptr && rows->owner) owned[rank_of(name)][*rows->owner] += byte_count(parameter);
  }
  std::set<int> replicas;
  for (int rank = 0; rank < mesh().stages; ++rank) {
    const auto most = std::ranges::max_element(owned[rank]);
    if (static_cast<double>(*most - owned[rank][0]) >
        kNegligible * static_cast<double>(first.ranks(rank).peak_bytes()))
      replicas.insert(static_cast<int>(most - owned[rank].begin()));
  }
  return replicas;
}

pb::CostEstimate Planner::estimate(const TrainingStages& stages, const ReplicaUses& uses,
                                   int micro_batches) const {
  auto of_replica = [&](int replica) {
    StepRequirements requirements = stages.requirements;
    std::vector<pb::RankProgram> programs =
        step_programs(requirements, uses, context(), replica, /*has_checks=*/false);
    programs.insert(programs.end(), stages.programs.begin(), stages.programs.end());
    const pb::TaskGraph graph =
        checked_graph(graph_for(micro_batches, requirements.dependencies), options_.ranks());
    return estimate_cost(graph, options_.ranks(), programs, processor_of(options_), optimizer_);
  };
  pb::CostEstimate expected = of_replica(0);
  // Replicas that own whole parameters differ, and the fullest must fit.
  for (const int replica : fuller_replicas(stages.requirements, expected)) {
    const pb::CostEstimate other = of_replica(replica);
    for (int rank = 0; rank < expected.ranks_size(); ++rank) {
      if (other.ranks(rank).peak_bytes() > expected.ranks(rank).peak_bytes())
        *expected.mutable_ranks(rank) = other.ranks(rank);
    }
  }
  if (!options_.has_edited()) expected.set_schedule(pb::Schedule_Name(layout_->schedule));
  expected.set_replicas(mesh().replicas);
  expected.set_tensor_parallel(mesh().tensor);
  for (const auto& [name, weight] : placement_.whole_weights())
    *expected.add_whole_weights() = weight;
  expected.set_shard_weights(mesh().replicas > 1 && options_.shard_weights());
  return expected;
}

RankCommands Planner::prepare_step(const std::vector<MicroBatch>& micro_batches) {
  StepShape shape{{}, static_cast<int>(shares_of(micro_batches)[0].size())};
  for (const MicroBatch& micro_batch : micro_batches) shape.first.insert(micro_batch.program);
  if (shape == prepared_) return {};

  std::vector<Needs> needs(mesh().tensor);
  for (const int id : shape.first) {
    for (int tensor = 0; tensor < mesh().tensor; ++tensor) {
      needs[tensor].requirements.merge(programs_.at(id).needs[tensor].requirements);
      merge_uses(needs[tensor].uses, programs_.at(id).needs[tensor].uses);
    }
    if (has_count(programs_.at(id).fetch_names) ==
        has_count(programs_.at(micro_batches[0].program).fetch_names))
      continue;
    throw Error(pb::Failure::CONFIG,
                "loss_fn returns a count for only some of the step's micro-batches");
  }
  RankCommands commands = to_all();
  Dependencies dependencies;
  for (int tensor = 0; tensor < mesh().tensor; ++tensor) {
    auto& [requirements, uses] = needs[tensor];
    for (int replica = 0; replica < mesh().replicas; ++replica) {
      const DeviceMesh::Coordinate copy{.replica = replica, .tensor = tensor};
      install(kStepProgram,
              step_programs(requirements, uses, context(), replica, /*has_checks=*/true), copy,
              commands);
      if (mesh().replicas > 1)
        install(kIdleProgram, std::vector<pb::RankProgram>(mesh().stages), copy, commands);
    }
    dependencies.merge(requirements.dependencies);
  }
  pb::TaskGraph graph = graph_for(shape.second, dependencies);
  if (mesh().ranks() > mesh().stages) graph = replica_graph(graph, mesh());
  graph = checked_graph(std::move(graph), mesh().ranks());
  for (RankCommand& each : commands) *each.command.mutable_install()->mutable_graph() = graph;
  prepared_ = std::move(shape);
  requirements_ = std::make_shared<StepRequirements>(std::move(needs[0].requirements));
  return commands;
}

pb::Run Planner::run_of(const std::vector<MicroBatch>& micro_batches, const Shares& shares,
                        int replica, uint64_t steps_done) const {
  pb::Run run;
  auto add_scope = [&](int program, size_t index) {
    run.add_programs(program);
    if (mesh().replicas > 1) run.add_micro_batches(index);
  };
  for (const size_t i : shares[replica]) add_scope(micro_batches[i].program, i);
  for (size_t i = shares[replica].size(); i < shares[0].size(); ++i) add_scope(kIdleProgram, 0);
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

  const Shares shares = shares_of(micro_batches);
  std::vector<std::vector<at::Tensor>> feeds(mesh().replicas);
  bool has_kept_feeds = false;

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::vector<int> replicas = replicas_of(shares);
  std::map<std::pair<int, int64_t>, at::Tensor> weights;
  std::vector<int64_t> rows_taken(batches.size());
  for (size_t i = 0; i < micro_batches.size(); ++i) {
    const auto& [program, rows, batch] = micro_batches[i];
    at::Tensor& weight = weights[{program, rows}];
    if (!weight.defined()) {
      weight = at::scalar_tensor(static_cast<double>(rows) / static_cast<double>(total_rows),
                                 programs_.at(program).weight_dtype);
    }
    int64_t& first_row = rows_taken.at(batch);
    std::vector<at::Tensor>& own = feeds[replicas[i]];
    const bool stays_here = replicas[i] == 0 && layout_->rank_of[0] == 0 && mesh().tensor == 1;
    for (const at::Tensor& tensor : batches[batch]) {
      at::Tensor& feed = own.emplace_back();
      has_kept_feeds |= tensor.is_meta();
      if (tensor.is_meta()) continue;
      const bool is_whole = tensor.dim() == 0 || uses[batch] == 1;
      feed = is_whole ? tensor : tensor.slice(0, first_row, first_row + rows);
      if (!stays_here) feed = on_host(feed);
    }
    own.push_back(weight);
    first_row += rows;
  }

  RankCommands commands;
  const BundlePtr for_others = make_bundle(hyperparameters.vec());
  for (int replica = 0; replica < mesh().replicas; ++replica) {
    pb::Command command;
    *command.mutable_run() = run_of(micro_batches, shares, replica, steps_done);
    command.mutable_run()->set_has_kept_feeds(has_kept_feeds);
    std::ranges::copy(hyperparameters, std::back_inserter(feeds[replica]));
    address_replica(replica, command, make_bundle(std::move(feeds[replica])), for_others, commands);
  }
  return commands;
}

void Planner::address_replica(int replica, const pb::Command& command, const BundlePtr& feeds,
                              const BundlePtr& for_others, RankCommands& commands) const {
  auto add = [&](int first_stage, int end_stage, const BundlePtr& bundle) {
    const int count = (end_stage - first_stage) * mesh().tensor;
    if (count > 0)
      commands.push_back({mesh().rank({replica, first_stage}), command, bundle, count});
  };
  const int fed = layout_->rank_of[0];
  add(0, fed, for_others);
  add(fed, fed + 1, feeds);
  add(fed + 1, mesh().stages, for_others);
}

StepResult Planner::result(const std::vector<MicroBatch>& micro_batches,
                           const std::vector<BundlePtr>& answers) const {
  std::vector<size_t> taken(answers.size());
  std::vector<MicroBatchResult> results;
  results.reserve(micro_batches.size());
  const std::vector<int> replicas = replicas_of(shares_of(micro_batches));
  for (size_t i = 0; i < micro_batches.size(); ++i) {
    const Installed& program = programs_.at(micro_batches[i].program);
    results.push_back({micro_batches[i].rows, program.fetch_names, {}});
    for (const int rank : program.fetch_ranks) {
      const int from = mesh().rank({replicas[i], rank});
      results.back().values.push_back(answers[from]->tensors.at(taken[from]++));
    }
  }
  StepResult result = combine(results);
  const int rank = mesh().rank({.stage = layout_->rank_of[0]});
  if (answers[rank] && taken[rank] < answers[rank]->tensors.size()) {
    result.metrics["grad_norm"] = answers[rank]->tensors.back().item<double>();
  }
  return result;
}

}  // namespace tugline
