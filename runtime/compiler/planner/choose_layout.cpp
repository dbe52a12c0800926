#include "runtime/compiler/planner/choose_layout.h"

#include <array>

#include "runtime/base/error.h"
#include "runtime/compiler/cost/estimate.h"
#include "runtime/schedule/graph_edits.h"
#include "runtime/schedule/topology.h"

namespace tugline {
namespace {

// More stages on a rank shrink the bubble further, but each adds a cut for activations to cross.
constexpr int kInterleavedStagesPerRank = 2;
// The cost model is no more precise than this.
constexpr double kWorthwhileGain = 0.02;

Layout with_options(Layout layout, const pb::PipelineOptions& options) {
  layout.clips = options.clip_norm() > 0;
  layout.recomputes = options.recompute();
  layout.on_gpus = options.on_gpus();
  return layout;
}

Layout layout_for(pb::Schedule schedule, const pb::PipelineOptions& options) {
  const int per_rank = schedule == pb::INTERLEAVED ? kInterleavedStagesPerRank : 1;
  const int stages =
      options.split().empty() ? per_rank * options.ranks() : options.split_size() + 1;
  return with_options(Layout::of(schedule, options.ranks(), stages), options);
}

double step_seconds(const pb::Program& program, const pb::PipelineOptions& options,
                    const Layout& layout) {
  Owners owners;
  const TrainingStages stages =
      split_for_training(program, cuts_for(program, options, layout, {}), layout, owners);
  pb::TaskGraph graph =
      pipeline_graph(layout, options.micro_batches(), stages.requirements.dependencies);
  add_source_and_sink(graph);
  return estimate_cost(graph, options.ranks(), stages.programs, processor_of(options)).seconds();
}

}  // namespace

Cuts cuts_for(const pb::Program& program, const pb::PipelineOptions& options, const Layout& layout,
              const Owners& owners) {
  return choose_cuts(program,
                     {.stages = layout.stages(),
                      .modules = {options.split().begin(), options.split().end()},
                      .micro_batches = options.micro_batches(),
                      .processor = processor_of(options),
                      .weight_of_state = layout.weight_of_state},
                     owners);
}

Layout choose_layout(const pb::Program& program, const pb::PipelineOptions& options) {
  if (options.has_edited()) {
    return with_options(layout_of_edited(options.edited(), options.ranks()), options);
  }
  if (options.schedule() != pb::AUTO) return layout_for(options.schedule(), options);

  // GPipe is no candidate: it has the bubble of 1F1B, and needs more memory.
  Layout best = layout_for(pb::ONE_F_ONE_B, options);
  // The others hold more activations, which recomputation is there to avoid.
  if (options.ranks() == 1 || options.recompute()) return best;
  double best_seconds = step_seconds(program, options, best);
  std::array others{layout_for(pb::ZERO_BUBBLE, options), layout_for(pb::ZERO_BUBBLE, options),
                    layout_for(pb::INTERLEAVED, options)};
  others[1].runs_ahead = true;
  for (Layout& layout : others) {
    const double seconds = step_seconds(program, options, layout);
    if (seconds > best_seconds * (1 - kWorthwhileGain)) continue;
    best = std::move(layout);
    best_seconds = seconds;
  }
  return best;
}

}  // namespace tugline
