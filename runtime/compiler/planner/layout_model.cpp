#include "runtime/compiler/planner/layout_model.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/planner/choose_layout.h"
#include "runtime/compiler/sharding/shard.h"

namespace tugline {
namespace {

/// Returns nothing if no weight can be sharded.
std::optional<pb::Program> largest_shard(const pb::Program& program, int degree) {
  try {
    StateSlices slices;
    std::vector<pb::Program> shards = shard_for_training(program, degree, slices);
    if (std::ranges::all_of(slices, [](const auto& entry) { return entry.second.empty(); }))
      return std::nullopt;
    return std::move(shards[0]);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

LayoutModel::LayoutModel(pb::Program program, pb::PipelineOptions options,
                         const pb::Optimizer& optimizer)
    : program_(std::move(program)), options_(std::move(options)) {
  int group = 0;
  for (const pb::Optimizer::Member& member : optimizer.members()) {
    for (int own = 0; own < member.group_count(); ++own, ++group) {
      for (const std::string& name : optimizer.groups(group).names())
        moments_[name] = own < member.moments_size() ? member.moments(own) : 2;
    }
  }
}

std::unique_ptr<LayoutModel::Profiled> LayoutModel::profile_for(int tensor_parallel) const {
  std::optional<pb::Program> shard =
      tensor_parallel > 1 ? largest_shard(program_, tensor_parallel) : program_;
  if (!shard) return nullptr;
  run_passes(PassPhase::kOptimize, *shard,
             {.fast = options_.fast(),
              .device = options_.on_gpus() ? c10::kCUDA : c10::kCPU,
              .spans_tasks = true});
  return std::make_unique<Profiled>(std::move(*shard), processor_of(options_));
}

std::optional<Forecast> LayoutModel::forecast(const LayoutTrial& trial) {
  const int degree = trial.mesh.tensor;
  if (!profiles_.contains(degree)) profiles_.emplace(degree, profile_for(degree));
  const Profiled* profiled = profiles_.at(degree).get();
  if (profiled == nullptr) return std::nullopt;
  return tugline::forecast(profiled->profile, trial, [&](const pb::Variable& parameter) {
    const auto found = moments_.find(parameter.name());
    return found == moments_.end() ? 0 : found->second;
  });
}

}  // namespace tugline
