#include "runtime/compiler/partition/training_stages.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/compiler/partition/splitter.h"
#include "runtime/compiler/passes/liveness.h"
#include "runtime/compiler/passes/stage_passes.h"
#include "runtime/exec/optimizer_ops.h"

namespace tugline {
namespace {

/// With P stages, a micro-batch passes through 2P segments: the forward passes of stages 0 to P-1,
/// and then their backward passes in reverse. This maps either pass of a stage to the other.
int opposite_segment(const Layout& layout, int segment) {
  return 2 * layout.stages() - 1 - segment;
}

/// Returns each op's segment. A gradient is accumulated by its parameter's owner, except that a
/// partial sum on a later stage gets a variable of its own, which this adds to the program.
std::vector<int> assign_segments(pb::Program& program, const Cuts& cuts, const Layout& layout,
                                 const Owners& owners, StepRequirements& step) {
  ir::Builder builder(program);
  std::vector<int> segments;
  for (pb::Op& op : *program.mutable_ops()) {
    int stage = stage_at(cuts, op.position());
    for (const int written : std::vector(op.writes().begin(), op.writes().end())) {
      if (builder[written].kind() != pb::Variable::GRADIENT) continue;
      const pb::Variable& parameter = builder[builder[written].parameter()];
      const int owner = owners.at(parameter.name());
      if (is_presence(builder[written])) {
        step.recorded.insert(parameter.name());
        step.optional.insert(parameter.name());
        stage = owner;
        continue;
      }
      step.trained.try_emplace(parameter.name(), parameter);
      if (!is_partial_sum(builder[written])) {
        stage = owner;
        continue;
      }
      int sum = add_gradient(builder, parameter);
      if (stage != owner) {
        sum = add_sum_of_stage(builder, parameter, stage);
        builder.variable(sum).set_parameter(builder[written].parameter());
        step.partial_sums[parameter.name()].insert(stage);
        step.dependencies.sharing_stages.insert(stage);
      }
      renumber(op, [&](int index) { return index == written ? sum : index; });
    }
    segments.push_back(op.role() == pb::FORWARD ? stage : opposite_segment(layout, stage));
  }
  return segments;
}

/// Turns the segments of a split into the tasks of a pipeline's ranks.
class StageAssembler {
 public:
  StageAssembler(const pb::Program& program, const std::vector<int>& segments, const Layout& layout,
                 const Owners& owners, TrainingStages& result)
      : program_(program),
        graph_(program),
        layout_(layout),
        owners_(owners),
        result_(result),
        splitter_(graph_, segments, policy()) {}

  void run() {
    result_.programs.resize(layout_.ranks);
    return_written_state();
    for (int i = 0; i < program_.fetches_size(); ++i) {
      const int fetch = program_.fetches(i);
      // A result that is later changed in place is fetched after the last change.
      const int segment =
          std::max({0, splitter_.holder(fetch), splitter_.storage(fetch).last_write});
      splitter_.route(fetch, segment);
      part_of(segment).add_fetches(fetch);
      result_.fetch_ranks.push_back(rank_of(segment));
      if (std::ranges::count(program_.finite(), i) > 0)
        bodies_[backward_of(stage_of(segment))].add_finite(fetch);
    }
    for (const auto& [index, readers] : splitter_.broadcasts) {
      auto& [state, stages] = step_.shared[graph_[index].name()];
      state = graph_[index];
      for (const int reader : readers) stages.insert(stage_of(reader));
    }
    for (int stage = 0; stage < layout_.stages(); ++stage) {
      pb::Body& backward = bodies_[backward_of(stage)];
      accumulate_in_head(backward, program_.variables());
      if (layout_.recomputes || layout_.saved_bytes_budget.contains(stage))
        checkpoint_activations(stage);
      result_.saved_bytes.push_back(saved_bytes(bodies_[stage], backward, program_.variables()));
    }
    assemble();
  }

 private:
  int backward_of(int stage) const { return opposite_segment(layout_, stage); }
  int stage_of(int segment) const { return std::min(segment, backward_of(segment)); }
  int rank_of(int segment) const { return layout_.rank_of[stage_of(segment)]; }
  pb::RankProgram& part_of(int segment) { return result_.programs[rank_of(segment)]; }

  /// The batch enters at segment 0, and state at its owner's forward pass.
  SplitPolicy policy() const {
    SplitPolicy made{SplitPolicy::Routing::kFollowWrites, SplitPolicy::Weights::kOneOwner};
    for (int segment = 0; segment < 2 * layout_.stages(); ++segment)
      made.ranks.push_back(rank_of(segment));
    for (int i = 0; i < program_.variables_size(); ++i) {
      if (graph_[i].kind() == pb::Variable::FEED) made.entries[i] = 0;
      const auto owner = owners_.find(graph_[i].name());
      if (graph_[i].kind() == pb::Variable::STATE && owner != owners_.end())
        made.entries[i] = owner->second;
    }
    return made;
  }

  void return_written_state() {
    std::set<int> read_in_forward;
    for (const pb::Op& op : graph_.ops()) {
      if (op.role() != pb::FORWARD) continue;
      for (const int input : inputs_of(op)) read_in_forward.insert(graph_[input].storage());
    }
    for (int i = 0; i < program_.variables_size(); ++i) {
      const auto& [segments, last_write] = splitter_.storage(i);
      if (graph_[i].kind() != pb::Variable::STATE || last_write < 0) continue;
      const int owner = owners_.at(graph_[i].name());
      step_.written.insert(graph_[i].name());
      part_of(owner).add_written_state(i);
      written_state_.insert(i);
      // The total of the counts is like this: only the backward pass adds to it.
      const bool is_of_one_pass =
          segments == std::set{owner, backward_of(owner)} && !read_in_forward.contains(i);
      if (segments.size() == 1 || is_of_one_pass) continue;
      // The next micro-batch must wait until this one has returned the buffer to its owner.
      step_.dependencies.serial_stages.insert(owner);
      splitter_.route(i, backward_of(owner));
    }
  }

  void checkpoint_activations(int stage) {
    std::set<int> pinned;
    std::set<int> changing;
    for (int i = 0; i < program_.variables_size(); ++i) {
      if (graph_[i].storage() != i) continue;
      const auto& [segments, last_write] = splitter_.storage(i);
      auto is_elsewhere = [&](int segment) { return stage_of(segment) != stage; };
      if (graph_.is_fetched(i) || std::ranges::any_of(segments, is_elsewhere)) pinned.insert(i);
      // The next micro-batch writes a buffer before this one comes back.
      if (last_write > stage || (is_persistent(graph_[i]) && last_write >= 0)) changing.insert(i);
    }
    for (const auto& transfer : splitter_.transfers)
      pinned.insert(graph_[transfer.variable].storage());
    RecomputeOptions options{std::move(pinned), std::move(changing)};
    if (!layout_.recomputes) options.budget_bytes = layout_.saved_bytes_budget.at(stage);
    if (layout_.on_gpus) options.processor = Processor::kGpu;
    recompute(bodies_[stage], bodies_[backward_of(stage)], program_.variables(), options);
  }

  void assemble() {
    for (int stage = 0; stage < layout_.stages(); ++stage) {
      bodies_[stage].set_task(task_id(stage, Phase::kForward));
      bodies_[backward_of(stage)].set_task(task_id(stage, Phase::kBackward));
    }
    for (const auto& [ends, indices] : splitter_.channels()) {
      pb::Body& from = bodies_[ends.first];
      pb::Body& to = bodies_[ends.second];
      pb::Channel channel;
      channel.mutable_variables()->Assign(indices.begin(), indices.end());
      channel.set_whole_storages(std::ranges::any_of(
          indices, [&](int index) { return graph_.is_addressed_by_offset(index); }));
      add_channel(from, to, std::move(channel));
      step_.dependencies.channels.emplace(from.task(), to.task());
    }
    for (pb::RankProgram& part : result_.programs) {
      *part.mutable_variables() = program_.variables();
      *part.mutable_extensions() = program_.extensions();
    }
    for (int segment = 0; segment < std::ssize(bodies_); ++segment) {
      pb::Body& body = *part_of(segment).add_bodies() = std::move(bodies_[segment]);
      if (segment >= layout_.stages() && layout_.deferring.contains(stage_of(segment)))
        defer_weight_gradients(body, segment);
    }
    *part_of(0).mutable_feeds() = program_.feeds();
  }

  void defer_weight_gradients(pb::Body& backward, int segment) {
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
    for (int i = 0; i < program_.variables_size() && !read_later.empty(); ++i) {
      if (splitter_.storage(i).last_write > segment) changing.insert(graph_[i].storage());
    }
    Ops deferred = take_weight_gradients(backward, program_.variables(), changing, read_later);
    pb::Body& weights = *part_of(segment).add_bodies();
    weights.set_task(task_id(stage_of(segment), Phase::kWeights));
    weights.mutable_ops()->Swap(&deferred);
  }

  const pb::Program& program_;
  const ir::Graph graph_;
  const Layout& layout_;
  const Owners& owners_;
  TrainingStages& result_;
  StepRequirements& step_ = result_.requirements;
  Splitter splitter_;
  std::vector<pb::Body>& bodies_ = splitter_.bodies;
  std::set<int> written_state_;
};

}  // namespace

void StepRequirements::merge(const StepRequirements& other) {
  dependencies.merge(other.dependencies);
  counts |= other.counts;
  recorded.insert(other.recorded.begin(), other.recorded.end());
  for (const auto& [name, parameter] : other.trained) {
    if (!other.optional.contains(name)) {
      optional.erase(name);
    } else if (!trained.contains(name)) {
      optional.insert(name);
    }
  }
  for (const auto& [name, parameter] : other.trained) {
    const pb::Variable& known = trained.try_emplace(name, parameter).first->second;
    if (known.has_sparse_gradient() == parameter.has_sparse_gradient()) continue;
    throw Error(pb::Failure::CONFIG, "'", name,
                "' gets a sparse gradient from only some of the step's micro-batches; make it with "
                "sparse=False");
  }
  for (const auto& [name, stages] : other.partial_sums)
    partial_sums[name].insert(stages.begin(), stages.end());
  casts.insert(other.casts.begin(), other.casts.end());
  written.insert(other.written.begin(), other.written.end());
  for (const auto& [name, use] : other.shared) {
    auto& [state, readers] = shared[name];
    state = use.first;
    readers.insert(use.second.begin(), use.second.end());
  }
}

TrainingStages split_for_training(pb::Program program, const Cuts& cuts, const Layout& layout,
                                  Owners& owners) {
  assign_owners(ir::Graph(program), cuts, owners);
  TrainingStages stages;
  const std::vector<int> segments =
      assign_segments(program, cuts, layout, owners, stages.requirements);
  StageAssembler(program, segments, layout, owners, stages).run();
  const pb::TaskGraph graph = pipeline_graph(layout, 1, stages.requirements.dependencies);
  const Topology topology(graph);
  for (pb::RankProgram& part : stages.programs) plan_liveness(part, topology);
  return stages;
}

}  // namespace tugline
