#include "runtime/compiler/partition/placement.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/liveness.h"
#include "runtime/compiler/passes/stage_passes.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

/// A micro-batch passes through 2P segments: the forward passes of stages 0 to P-1, and then their
/// backward passes in reverse.
class Placer {
 public:
  Placer(pb::Program program, const Cuts& cuts, const Layout& layout, Owners& owners)
      : program_(std::move(program)),
        cuts_(cuts),
        layout_(layout),
        owners_(owners),
        stages_(layout.stages()),
        bodies_(2 * cuts.size() + 2),
        defined_in_(program_.variables_size()),
        storages_(program_.variables_size()) {}

  Placement run() && {
    assign_owners();
    assign_partial_sums();
    assign_ops();
    for (int segment = 0; segment < std::ssize(bodies_); ++segment) {
      for (const pb::Op& op : bodies_[segment].ops()) {
        for (const int input : inputs_of(op)) route(input, segment);
      }
    }
    placement_.programs.resize(layout_.ranks);
    settle_written_state();
    for (int i = 0; i < program_.fetches_size(); ++i) {
      const int fetch = program_.fetches(i);
      // A result that is later changed in place is taken when that is over.
      const int segment = std::max(defined_in_[fetch], storage_of(fetch).last_write);
      route(fetch, segment);
      part_of(segment).add_fetches(fetch);
      placement_.fetch_ranks.push_back(rank_of(segment));
      if (std::ranges::count(program_.finite(), i) > 0)
        bodies_[backward_of(stage_of(segment))].add_finite(fetch);
    }
    for (int stage = 0; layout_.recomputes && stage < stages_; ++stage) drop_activations(stage);
    assemble();
    return std::move(placement_);
  }

 private:
  struct Storage {
    std::set<int> segments;
    int last_write = -1;
    bool addressed_by_offset = false;
  };

  int stage_of(int segment) const { return std::min(segment, backward_of(segment)); }
  int backward_of(int stage) const { return 2 * stages_ - 1 - stage; }
  int rank_of(int segment) const { return layout_.rank_of[stage_of(segment)]; }
  pb::RankProgram& part_of(int segment) { return placement_.programs[rank_of(segment)]; }
  const pb::Variable& variable(int index) const { return program_.variables(index); }
  Storage& storage_of(int index) { return storages_[variable(index).storage()]; }

  /// The state that a variable is, or is the gradient of.
  const pb::Variable& state_behind(int index) const {
    const bool is_gradient = variable(index).kind() == pb::Variable::GRADIENT;
    return variable(is_gradient ? variable(index).parameter() : index);
  }

  bool is_on_one_rank(const Storage& storage) const {
    return std::ranges::all_of(storage.segments, [&](int segment) {
      return rank_of(segment) == rank_of(*storage.segments.begin());
    });
  }

  void assign_owners() {
    Owners first_users;
    for (const pb::Op& op : program_.ops()) {
      const int stage = stage_at(cuts_, op.position());
      for (const int input : inputs_of(op)) {
        if (!is_persistent(variable(input))) continue;
        int& first = first_users.try_emplace(state_behind(input).name(), stage).first->second;
        first = std::min(first, stage);
      }
    }
    for (const auto& [name, stage] : first_users) {
      const int owner = owners_.try_emplace(name, stage).first->second;
      TUGLINE_CHECK(owner <= stage, "'", name, "' is used before the stage that owns it");
    }
    for (int i = 0; i < program_.variables_size(); ++i) {
      if (variable(i).kind() == pb::Variable::FEED) storage_of(i).segments.insert(0);
      if (variable(i).kind() != pb::Variable::STATE) continue;
      if (!first_users.contains(variable(i).name())) continue;
      defined_in_[i] = owners_.at(variable(i).name());
      storage_of(i).segments.insert(defined_in_[i]);
    }
  }

  /// The owner adds to the gradient itself, and each later stage to a sum of its own.
  void assign_partial_sums() {
    ir::Builder table(program_);
    for (pb::Op& op : *program_.mutable_ops()) {
      if (op.writes().empty() || !is_partial_sum(variable(op.writes(0)))) continue;
      const int partial = op.writes(0);
      const pb::Variable& parameter = state_behind(partial);
      const int stage = stage_at(cuts_, op.position());
      int sum = add_gradient(table, parameter);
      if (stage != owners_.at(parameter.name())) {
        sum = add_sum_of_stage(table, parameter, stage);
        program_.mutable_variables(sum)->set_parameter(variable(partial).parameter());
        sums_of_stages_.insert(sum);
        placement_.needs.partial_sums[parameter.name()].insert(stage);
        placement_.needs.dependencies.sharing_stages.insert(stage);
      }
      renumber(op, [&](int index) { return index == partial ? sum : index; });
    }
    defined_in_.resize(program_.variables_size());
    storages_.resize(program_.variables_size());
  }

  void assign_ops() {
    for (const pb::Op& op : program_.ops()) {
      int stage = stage_at(cuts_, op.position());
      for (const int written : op.writes()) {
        if (variable(written).kind() != pb::Variable::GRADIENT) continue;
        const pb::Variable& parameter = state_behind(written);
        if (!sums_of_stages_.contains(written)) stage = owners_.at(parameter.name());
        if (!placement_.needs.trained.emplace(parameter.name(), parameter).second)
          std::erase(placement_.needs.completed, parameter.name());
        placement_.needs.completed.push_back(parameter.name());
      }
      const int segment = op.role() == pb::FORWARD ? stage : backward_of(stage);
      *bodies_[segment].add_ops() = op;
      for (const int output : outputs_of(op)) defined_in_[output] = segment;
      for (const int input : inputs_of(op)) {
        storage_of(input).segments.insert(segment);
        if (op.role() == pb::FORWARD) read_in_forward_.insert(variable(input).storage());
        storage_of(input).addressed_by_offset |= has_trait(op, ir::kAddressesByOffset);
      }
      for (const int output : outputs_of(op)) storage_of(output).segments.insert(segment);
      for (const int written : op.writes()) {
        storage_of(written).last_write = std::max(storage_of(written).last_write, segment);
      }
    }
  }

  /// Sees to it that `user` finds the variable's current value. Call it in the order of segments.
  void route(int index, int user) {
    const pb::Variable::Kind kind = variable(index).kind();
    const Storage& storage = storage_of(index);
    if (kind == pb::Variable::CONSTANT || kind == pb::Variable::GRADIENT) return;
    if (is_on_one_rank(storage)) return;

    int holder = defined_in_[index];
    if (kind == pb::Variable::STATE && storage.last_write < 0) {
      if (rank_of(user) == rank_of(holder)) return;
      auto& [state, readers] = placement_.needs.shared[variable(index).name()];
      state = variable(index);
      readers.insert(stage_of(user));
      return;
    }
    // Until its last write, memory moves from segment to segment with all its views in one
    // message, so that exactly one copy is current.
    for (; holder < std::min(user, storage.last_write); ++holder) send(index, holder, holder + 1);
    if (holder < user && delivered_.emplace(index, rank_of(user)).second) send(index, holder, user);
  }

  void send(int index, int from, int to) {
    if (rank_of(from) != rank_of(to)) transfers_[{from, to}].insert(index);
  }

  void settle_written_state() {
    for (int i = 0; i < program_.variables_size(); ++i) {
      const Storage& storage = storage_of(i);
      if (variable(i).kind() != pb::Variable::STATE || storage.last_write < 0) continue;
      const int owner = defined_in_[i];
      placement_.needs.written.insert(variable(i).name());
      part_of(owner).add_written_state(i);
      written_state_.insert(i);
      // Such as the total of the counts, which only the backward pass adds to.
      const bool is_of_one_pass =
          storage.segments == std::set{owner, backward_of(owner)} && !read_in_forward_.contains(i);
      if (storage.segments.size() == 1 || is_of_one_pass) continue;
      // The next micro-batch must wait until this one is done with it, and has brought it home.
      placement_.needs.dependencies.serial_stages.insert(owner);
      route(i, backward_of(owner));
    }
  }

  void drop_activations(int stage) {
    std::set<int> pinned;
    std::set<int> changing;
    for (int index = 0; index < std::ssize(storages_); ++index) {
      const Storage& storage = storages_[index];
      auto is_elsewhere = [&](int segment) { return stage_of(segment) != stage; };
      if (std::ranges::any_of(storage.segments, is_elsewhere)) pinned.insert(index);
      // The next micro-batch writes a buffer before this one comes back.
      const bool is_buffer = is_persistent(variable(index)) && storage.last_write >= 0;
      if (storage.last_write > stage || is_buffer) changing.insert(index);
    }
    for (const int fetch : program_.fetches()) pinned.insert(variable(fetch).storage());
    for (const auto& [ends, indices] : transfers_) {
      for (const int index : indices) pinned.insert(variable(index).storage());
    }
    recompute(bodies_[stage], bodies_[backward_of(stage)], program_.variables(), pinned, changing);
  }

  void assemble() {
    for (int stage = 0; stage < stages_; ++stage) {
      bodies_[stage].set_task(task_id(stage, Phase::kForward));
      bodies_[backward_of(stage)].set_task(task_id(stage, Phase::kBackward));
    }
    for (const auto& [ends, indices] : transfers_) {
      pb::Body& from = bodies_[ends.first];
      pb::Body& to = bodies_[ends.second];
      pb::Channel channel;
      channel.mutable_variables()->Assign(indices.begin(), indices.end());
      channel.set_whole_storages(std::ranges::any_of(
          indices, [&](int index) { return storage_of(index).addressed_by_offset; }));
      add_channel(from, to, std::move(channel));
      placement_.needs.dependencies.channels.emplace(from.task(), to.task());
    }
    for (pb::RankProgram& part : placement_.programs) {
      *part.mutable_variables() = program_.variables();
      *part.mutable_extensions() = program_.extensions();
    }
    for (int segment = 0; segment < std::ssize(bodies_); ++segment) {
      pb::Body& body = *part_of(segment).add_bodies() = std::move(bodies_[segment]);
      if (segment >= stages_ && layout_.deferring.contains(stage_of(segment))) defer(body, segment);
    }
    *part_of(0).mutable_feeds() = program_.feeds();
  }

  void defer(pb::Body& backward, int segment) {
    // Later passes on this rank read from the same frame, with no channel to show it.
    std::set<int> read_later;
    for (int later = segment + 1; later < std::ssize(bodies_); ++later) {
      if (rank_of(later) != rank_of(segment)) continue;
      for (const pb::Op& op : bodies_[later].ops()) {
        for (const int input : inputs_of(op)) read_later.insert(input);
      }
      for (const pb::Channel& channel : bodies_[later].sends()) {
        read_later.insert(channel.variables().begin(), channel.variables().end());
      }
    }
    std::set<int> changing = written_state_;
    for (int storage = 0; storage < std::ssize(storages_); ++storage) {
      if (!read_later.empty() && storages_[storage].last_write > segment) changing.insert(storage);
    }
    Ops deferred = take_weight_gradients(backward, program_.variables(), changing, read_later);
    pb::Body& weights = *part_of(segment).add_bodies();
    weights.set_task(task_id(stage_of(segment), Phase::kWeights));
    weights.mutable_ops()->Swap(&deferred);
  }

  pb::Program program_;
  const Cuts& cuts_;
  const Layout& layout_;
  Owners& owners_;
  int stages_;
  /// By segment.
  std::vector<pb::Body> bodies_;
  /// By variable. The batch enters at segment 0, and state at its owner's forward pass.
  std::vector<int> defined_in_;
  std::vector<Storage> storages_;
  std::map<std::pair<int, int>, std::set<int>> transfers_;
  /// The (variable, rank) pairs for which the final value is already on its way.
  std::set<std::pair<int, int>> delivered_;
  std::set<int> written_state_;
  /// Storages.
  std::set<int> read_in_forward_;
  std::set<int> sums_of_stages_;
  Placement placement_;
};

}  // namespace

void StepNeeds::merge(const StepNeeds& other) {
  dependencies.merge(other.dependencies);
  counts |= other.counts;
  std::ranges::copy_if(other.completed, std::back_inserter(completed),
                       [&](const std::string& name) { return !trained.contains(name); });
  for (const auto& [name, parameter] : other.trained) {
    const pb::Variable& known = trained.try_emplace(name, parameter).first->second;
    if (known.has_sparse_gradient() == parameter.has_sparse_gradient()) continue;
    throw Error(
        pb::Failure::CONFIG, "'", name,
        "' gets a sparse gradient from only some of the step's pieces; make it with sparse=False");
  }
  for (const auto& [name, stages] : other.partial_sums)
    partial_sums[name].insert(stages.begin(), stages.end());
  written.insert(other.written.begin(), other.written.end());
  for (const auto& [name, use] : other.shared) {
    auto& [state, readers] = shared[name];
    state = use.first;
    readers.insert(use.second.begin(), use.second.end());
  }
}

Placement place(const pb::Program& program, const Cuts& cuts, const Layout& layout,
                Owners& owners) {
  Placement placement = Placer(program, cuts, layout, owners).run();
  const pb::TaskGraph graph = pipeline_graph(layout, 1, placement.needs.dependencies);
  const Topology topology(graph);
  for (pb::RankProgram& part : placement.programs) plan_liveness(part, topology);
  return placement;
}

void add_channel(pb::Body& from, pb::Body& to, pb::Channel channel) {
  channel.set_peer(to.task());
  *from.add_sends() = channel;
  channel.set_peer(from.task());
  *to.add_receives() = std::move(channel);
}

}  // namespace tugline
