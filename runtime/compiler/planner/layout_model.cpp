#include "runtime/compiler/planner/layout_model.h"

#include "runtime/compiler/passes/pipeline.h"
#include "runtime/compiler/planner/choose_layout.h"

namespace tugline {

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
  pb::Program program = program_;
  if (tensor_parallel > 1) return nullptr;
  run_passes(PassPhase::kOptimize, program,
             {.fast = options_.fast(),
              .device = options_.on_gpus() ? c10::kCUDA : c10::kCPU,
              .spans_tasks = true});
  return std::make_unique<Profiled>(std::move(program), processor_of(options_));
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
