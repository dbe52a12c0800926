#pragma once

#include <functional>

#include "runtime/collective/device_mesh.h"
#include "runtime/compiler/cost/hardware.h"
#include "runtime/compiler/planner/step_profile.h"

namespace tugline {

/// One way to run a step.
struct LayoutTrial {
  DeviceMesh mesh;
  Hardware hardware;
  bool shard_weights = false;
  /// In all replicas together.
  int micro_batches = 1;
  /// The ratio of a micro-batch's rows to those of the profiled program.
  double scale = 1;
  /// A step whose loss has a tail runs the forward pass twice.
  int forward_passes = 1;
  /// The schedule halves the bubble of 1F1B, and holds more micro-batches for that.
  bool fills_bubbles = false;
  /// The schedule holds all micro-batches at once.
  bool holds_all = false;
};

/// The time of a step and the peak of its fullest rank.
struct Forecast {
  double seconds = 0;
  double peak_bytes = 0;
  /// The same, if every stage recomputes all that it can.
  double recomputing_seconds = 0;
  double recomputing_peak_bytes = 0;
};

/// The elements of state that the optimiser keeps for each element of a parameter.
using MomentsOf = std::function<double(const pb::Variable&)>;

/// Takes time linear in the profile, since it neither splits the program nor simulates its tasks.
/// So it is rougher than `estimate_cost`, and quick enough to try hundreds of layouts.
Forecast forecast(const StepProfile& profile, const LayoutTrial& trial, const MomentsOf& moments);

}  // namespace tugline
