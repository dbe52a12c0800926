#pragma once

#include <atomic>
#include <memory>
#include <unordered_map>

#include "runtime/kernels/kv_cache.h"
#include "runtime/serving/batch.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/frame.h"

namespace tugline {

class Executor;
class Gpu;

/// One rank's part of each program of a served model, with its weights and its sequences' caches.
/// The compute thread uses it.
class StagePrograms {
 public:
  /// `given` has the plan's weights if they are not in a folder. `gpu` is null on the CPU.
  StagePrograms(pb::StagePlan plan, const TensorBundle& given, const Gpu* gpu);
  StagePrograms(const StagePrograms&) = delete;
  StagePrograms& operator=(const StagePrograms&) = delete;
  ~StagePrograms();

  bool is_paged(int part) const { return parts_.at(part).is_paged; }
  bool sends_whole_storages(int part) const { return parts_.at(part).sends_whole_storages; }

  void free_cache(uint64_t call) { caches_.erase(call); }
  /// Replaces the batch's tensors with this stage's results.
  void run(Batch& batch, const std::atomic<bool>& stop);

 private:
  struct Part {
    std::unique_ptr<Executor> executor;
    /// The cache with which a sequence begins, unless it is paged.
    std::vector<at::Tensor> empty_cache;
    bool sends_whole_storages;
    bool is_paged;
  };

  void run_paged(const Part& part, Batch& batch, const std::atomic<bool>& stop);
  void run_in_lockstep(const Part& part, Batch& batch, const std::atomic<bool>& stop);

  State state_;
  std::vector<Part> parts_;
  KvCache paged_cache_;
  std::unordered_map<uint64_t, std::vector<at::Tensor>> caches_;
};

}  // namespace tugline
