#pragma once

#include "runtime/ctr/pass_cache.h"
#include "runtime/ctr/worker_gpu.h"

namespace tugline {

/// A cache in a GPU's memory. Its steps only enqueue, unless the group goes through the host.
class GpuCache final : public PassCache {
 public:
  /// All must outlive it.
  GpuCache(const WorkerGpu& gpu, const StagedPass& pass, const TableClient& source,
           Communicator& workers, bool trains, const std::atomic<bool>& stop);

  void pull(const PassStep& step, const at::Tensor& pooled) override;
  void fill(const PassStep& step, const ModelInputs& inputs) const override;
  void push(const PassStep& step, const at::Tensor& gradients) override;
  void write_back() const override;

  /// Counts the scores of the worker's `logits` in the whole pass, which are undefined if it had no
  /// examples. Returns a `ScoreKeeper`'s tally, and a number that is not 0 if a logit was NaN.
  std::pair<at::Tensor, at::Tensor> tally(const at::Tensor& logits, int buckets) const;

 private:
  at::Tensor new_rows(int64_t count) const;
  at::Tensor exchange(const at::Tensor& sent, const std::vector<int64_t>& to,
                      const std::vector<int64_t>& from);
  void call_on_bags(const char* name, const Bags& bags, std::vector<c10::IValue> rest) const;

  const WorkerGpu& gpu_;
  const WorkerPassView& host_;
  const BasicWorkerPass<ArrayOnGpu>& device_;
  const std::atomic<bool>& stop_;
};

}  // namespace tugline
