#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "runtime/exec/scopes.h"
#include "runtime/serving/stage_group.h"

namespace tugline {

class BufferPool;
class Scheduler;
class Gpu;

/// What a stage works with. All of it outlives the stage.
struct StageSetting {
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
/// call: the failure goes on round the stages in place of tensors.
///
/// `plan` is a `pb::StagePlan`, and `given` has its weights if they are not in a folder.
std::unique_ptr<Scopes> make_stage(const std::string& plan, const TensorBundle& given,
                                   StageSetting setting);

}  // namespace tugline
