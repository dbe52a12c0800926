#pragma once

#include "messages/fleet.pb.h"
#include "runtime/compiler/partition/training_stages.h"

namespace tugline {

inline Processor processor_of(const pb::PipelineOptions& options) {
  return options.on_gpus() ? Processor::kGpu : Processor::kCpu;
}

/// Returns the cuts that the options ask for, with as many stages as the layout has.
Cuts cuts_for(const pb::Program& program, const pb::PipelineOptions& options, const Layout& layout,
              const Owners& owners);

/// Returns the layout of the options' schedule or edited graph. For AUTO it simulates a step of
/// `program` under each schedule, and takes the simplest unless another is clearly faster.
Layout choose_layout(const pb::Program& program, const pb::PipelineOptions& options);

}  // namespace tugline
