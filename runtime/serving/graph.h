#pragma once

#include "messages/task.pb.h"
#include "runtime/collective/device_mesh.h"

namespace tugline {

/// Each rank's stage is the task with that rank for its id. The others are on rank 0.
enum ServingTask : int64_t {
  kServingSource = -1,
  kServingSink = -2,
  kServingStart = 1 << 16,
  kServingCond,
  kServingTail,
};

inline bool is_stage(int64_t task) { return task >= 0 && task < kServingStart; }

struct ServingLayout {
  DeviceMesh mesh() const { return {.stages = pp_degree, .tensor = mp_degree}; }
  int ranks() const { return mesh().ranks(); }

  int pp_degree = 1;
  int mp_degree = 1;
  bool on_gpus = false;
};

/// The persistent graph that serves all requests. It has a scope for each stage. A scope goes round
/// its loop with one batch after another, for as long as the scheduler has any.
///
///     source -> start -> cond -> stage 0 -> ... -> last stage -> tail -> cond -> sink
///
/// Rank j of a stage feeds rank j of the next. All run the batches in the Cond's order, so the
/// ranks of a stage reach the same collectives.
pb::TaskGraph serving_graph(const ServingLayout& layout);

}  // namespace tugline
