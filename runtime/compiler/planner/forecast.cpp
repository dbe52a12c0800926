#include "runtime/compiler/planner/forecast.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/compiler/partition/cuts.h"

namespace tugline {
namespace {

// Rank 0's part of any step, and what it adds for a round trip to the other ranks.
constexpr double kStepSeconds = 200e-6;
constexpr double kRoundSeconds = 100e-6;
// The tasks and messages of one micro-batch on one stage.
constexpr double kMicroBatchSeconds = 10e-6;
// A cut may move by this share of a stage's work, to where fewer bytes cross.
constexpr double kCutTolerance = 0.03;
constexpr double kCollectiveBucketBytes = 4 << 20;
constexpr double kMostRecomputedSegments = 64;

/// One stage's sums. Times and activations are those of one micro-batch.
struct StageLoad {
  double forward_seconds = 0;
  double backward_seconds = 0;
  double weights = 0;
  double trained_weights = 0;
  double casts = 0;
  double gradients = 0;
  double optimizer_state = 0;
  double largest_weight = 0;
  double largest_gradient = 0;
  /// Copies of other stages' weights, with their gradients.
  double borrowed = 0;
  /// What the forward pass keeps for the backward pass, its largest tensor, and the most at once.
  double saved = 0;
  double largest_saved = 0;
  double peak = 0;
  /// What crosses the stage's two ends, and the least that crosses any of its inner positions.
  double crossing = 0;
  double narrowest = 0;
};

class Forecaster {
 public:
  Forecaster(const StepProfile& profile, const LayoutTrial& trial)
      : profile_(profile),
        trial_(trial),
        mesh_(trial.mesh),
        count_((trial.micro_batches + mesh_.replicas - 1) / mesh_.replicas),
        stage_links_(trial.hardware, mesh_.stages * mesh_.tensor),
        replica_links_(trial.hardware, mesh_.ranks()),
        stages_(mesh_.stages) {}

  Forecast run(const MomentsOf& moments) && {
    const std::vector<double> seconds = time_ops();
    cut(seconds);
    for (size_t i = 0; i < seconds.size(); ++i) {
      StageLoad& stage = stages_[stage_of(i)];
      (profile_.ops[i].is_forward ? stage.forward_seconds : stage.backward_seconds) += seconds[i];
    }
    add_state(moments);
    add_activations();

    Forecast result{.seconds = step_seconds(false), .recomputing_seconds = step_seconds(true)};
    for (int index = 0; index < mesh_.stages; ++index) {
      const double state = state_bytes(stages_[index]);
      result.peak_bytes = std::max(result.peak_bytes, state + activation_bytes(index));
      result.recomputing_peak_bytes =
          std::max(result.recomputing_peak_bytes,
                   state + std::min(activation_bytes(index), recomputing_bytes(index)));
    }
    return result;
  }

 private:
  int stage_of(size_t op) const { return stage_at(cuts_, profile_.ops[op].position); }
  double crossing_at(int position) const { return profile_.crossings[position].at(trial_.scale); }

  std::vector<double> time_ops() const {
    const Interconnect links(trial_.hardware, mesh_.tensor);
    std::vector<double> seconds;
    seconds.reserve(profile_.ops.size());
    for (const StepProfile::Op& op : profile_.ops) {
      seconds.push_back(seconds_on(trial_.hardware, {op.serial, op.arithmetic.at(trial_.scale),
                                                     op.memory.at(trial_.scale)}));
      if (const double bytes = op.collective.at(trial_.scale); bytes > 0)
        seconds.back() += links.collective_seconds(bytes, mesh_.tensor);
    }
    return seconds;
  }

  /// Gives each stage in turn an equal share of the work that is left.
  void cut(const std::vector<double>& seconds) {
    std::vector<double> work(profile_.crossings.size());
    for (size_t i = 0; i < seconds.size(); ++i) work[profile_.ops[i].position + 1] += seconds[i];
    std::partial_sum(work.begin(), work.end(), work.begin());
    int begin = 0;
    for (int left = mesh_.stages; left > 1; --left) {
      const double share = (work.back() - work[begin]) / left;
      const double goal = work[begin] + share;
      auto badness = [&](int position) {
        const double miss = std::abs(work[position] - goal);
        return std::pair(std::max(miss, kCutTolerance * share), crossing_at(position));
      };
      int best = begin;
      for (int position = begin + 1; position < std::ssize(work); ++position) {
        if (badness(position) < badness(best)) best = position;
        if (work[position] > goal + kCutTolerance * share) break;
      }
      cuts_.push_back(begin = best);
    }
  }

  void add_state(const MomentsOf& moments) {
    for (const StepProfile::State& state : profile_.state) {
      const auto bytes = static_cast<double>(byte_count(*state.variable));
      const auto gradient = static_cast<double>(state.gradient ? byte_count(*state.gradient) : 0);
      StageLoad& owner = stages_[stage_at(cuts_, state.first_position)];
      StageLoad& last_user = stages_[stage_at(cuts_, state.last_position)];
      if (&last_user != &owner) last_user.borrowed += bytes + gradient;
      owner.weights += bytes;
      owner.casts += static_cast<double>(state.cast_bytes);
      owner.largest_weight = std::max(owner.largest_weight, bytes);
      if (gradient == 0) continue;
      const bool has_master = state.variable->has_master_weight();
      owner.trained_weights += bytes;
      owner.gradients += gradient;
      owner.optimizer_state +=
          has_master ? (moments(*state.variable) + 1) * gradient : moments(*state.variable) * bytes;
      owner.largest_gradient = std::max(owner.largest_gradient, gradient);
    }
  }

  void add_activations() {
    // By op, what its stage allocates for it, and frees after it.
    std::vector<double> allocated(profile_.ops.size());
    std::vector<double> freed(profile_.ops.size());
    for (const StepProfile::Buffer& buffer : profile_.buffers) {
      const double bytes = buffer.bytes.at(trial_.scale);
      const int index = stage_of(buffer.first);
      if (stage_of(buffer.last) != index) continue;
      allocated[buffer.first] += bytes;
      freed[buffer.last] += bytes;
      if (!profile_.ops[buffer.first].is_forward || profile_.ops[buffer.last].is_forward) continue;
      stages_[index].saved += bytes;
      stages_[index].largest_saved = std::max(stages_[index].largest_saved, bytes);
    }
    std::vector<double> held(stages_.size());
    for (size_t op = 0; op < allocated.size(); ++op) {
      const int index = stage_of(op);
      stages_[index].peak = std::max(stages_[index].peak, held[index] += allocated[op]);
      held[index] -= freed[op];
    }
    for (int index = 0; index < mesh_.stages; ++index) {
      const int begin = index > 0 ? cuts_[index - 1] : 0;
      const int end = index < std::ssize(cuts_) ? cuts_[index]
                                                : static_cast<int>(profile_.crossings.size()) - 1;
      stages_[index].crossing = crossing_at(begin) + crossing_at(end);
      stages_[index].narrowest = narrowest_between(begin, end);
    }
  }

  /// Little crosses near the two ends of a model, so this takes a low quantile and not the least.
  double narrowest_between(int begin, int end) const {
    std::vector<double> bytes;
    for (int position = begin; position <= end; ++position) bytes.push_back(crossing_at(position));
    const auto quantile = bytes.begin() + std::ssize(bytes) / 10;
    std::ranges::nth_element(bytes, quantile);
    return std::max(*quantile, 1.0);
  }

  double replica_collective(double bytes) const {
    return replica_links_.collective_seconds(bytes, mesh_.replicas,
                                             std::ceil(bytes / kCollectiveBucketBytes));
  }

  double micro_batch_seconds(const StageLoad& stage, bool recomputes) const {
    const int repeats = recomputes && stage.backward_seconds > 0 ? 1 : 0;
    const double compute =
        (trial_.forward_passes + repeats) * stage.forward_seconds + stage.backward_seconds;
    double seconds = kMicroBatchSeconds + compute;
    if (mesh_.stages > 1)
      seconds += stage_links_.exposed_seconds(stage_links_.send_seconds(stage.crossing), compute);
    const int gathers = trial_.shard_weights ? trial_.forward_passes + 1 : 0;
    const double collectives =
        replica_collective(stage.gradients) + gathers * replica_collective(stage.weights);
    return seconds + replica_links_.exposed_seconds(collectives, compute);
  }

  double once_a_step_seconds(const StageLoad& stage) const {
    const auto own_bytes = static_cast<int64_t>(stage.gradients / mesh_.replicas);
    const double update = update_seconds(own_bytes, trial_.hardware.processor);
    return seconds_on(trial_.hardware, {.memory = update}) +
           (trial_.shard_weights ? 0 : replica_collective(stage.trained_weights)) +
           (stage.borrowed > 0 ? stage_links_.send_seconds(stage.borrowed) : 0);
  }

  double step_seconds(bool recomputes) const {
    double slowest = 0;
    double all = 0;
    double longest_update = 0;
    double all_updates = 0;
    for (const StageLoad& stage : stages_) {
      const double seconds = micro_batch_seconds(stage, recomputes);
      slowest = std::max(slowest, seconds);
      all += seconds;
      longest_update = std::max(longest_update, once_a_step_seconds(stage));
      all_updates += once_a_step_seconds(stage);
    }
    const bool is_filled = trial_.fills_bubbles && count_ >= mesh_.stages;
    const double critical_path =
        count_ * slowest + (is_filled ? 0.5 : 1) * (all - slowest) + longest_update;
    const double in_turns =
        trial_.hardware.oversubscription * (count_ * all + all_updates) / mesh_.stages;
    return kStepSeconds + kRoundSeconds * std::log2(mesh_.ranks()) +
           std::max(critical_path, in_turns);
  }

  double state_bytes(const StageLoad& stage) const {
    const double replicas = mesh_.replicas;
    double bytes = stage.weights / (trial_.shard_weights ? replicas : 1) +
                   (stage.gradients + stage.optimizer_state) / replicas + stage.borrowed;
    // A micro-batch's gradient and a gathered weight are whole for a moment.
    if (replicas > 1) bytes += stage.largest_gradient;
    bytes += replicas > 1 && trial_.shard_weights ? stage.largest_weight : stage.casts;
    return bytes;
  }

  int in_flight(int index) const {
    if (trial_.holds_all) return count_;
    const int more = trial_.fills_bubbles && mesh_.stages > 1 ? (mesh_.stages + 1) / 2 : 0;
    return std::min(count_, mesh_.stages - index + more);
  }

  double activation_bytes(int index) const {
    const StageLoad& stage = stages_[index];
    return stage.peak + (in_flight(index) - 1) * stage.saved + in_flight(index) * stage.crossing;
  }

  /// Each micro-batch keeps the inputs of its segments, and one segment is recomputed at a time.
  double recomputing_bytes(int index) const {
    const StageLoad& stage = stages_[index];
    const double segments =
        std::clamp(std::sqrt(stage.saved / stage.narrowest), 1.0, kMostRecomputedSegments);
    return stage.peak - stage.saved + std::max(stage.saved / segments, stage.largest_saved) +
           in_flight(index) * (segments * stage.narrowest + stage.crossing);
  }

  const StepProfile& profile_;
  const LayoutTrial& trial_;
  const DeviceMesh& mesh_;
  /// The micro-batches of the busiest replica.
  int count_;
  Interconnect stage_links_;
  Interconnect replica_links_;
  Cuts cuts_;
  std::vector<StageLoad> stages_;
};

}  // namespace

Forecast forecast(const StepProfile& profile, const LayoutTrial& trial, const MomentsOf& moments) {
  return Forecaster(profile, trial).run(moments);
}

}  // namespace tugline
