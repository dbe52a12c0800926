#pragma once

#include <atomic>
#include <memory>

#include "messages/serving.pb.h"
#include "runtime/exec/scopes.h"
#include "runtime/serving/stage_group.h"

namespace tugline {

class BufferPool;
class Scheduler;
class Gpu;

/// What a stage works with. All of it outlives the stage.
struct StageContext {
  int rank;
  StageGroup& group;
  BufferPool& pool;
  const std::atomic<bool>& stop;
  /// Only on rank 0.
  std::shared_ptr<Scheduler> scheduler;
  /// Null on the CPU.
  const Gpu* gpu;
};

/// A rank's tasks of the serving graph, with its weights. A kernel that fails ends only its own
/// batch: the later stages pass the failure on in place of tensors.
///
/// `given` has the plan's weights if they are not in a folder.
std::unique_ptr<Scopes> make_stage(const pb::StagePlan& plan, const TensorBundle& given,
                                   StageContext context);

}  // namespace tugline
