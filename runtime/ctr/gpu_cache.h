#pragma once

#include "runtime/ctr/pass_cache.h"
#include "runtime/device/gpu.h"
#include "runtime/rpc/router.h"

namespace tugline {

template <class T>
using ArrayOnGpu = at::Tensor;

/// A worker's part of a pass, on the host and on its GPU.
struct PrefetchedPass {
  uint64_t number;
  /// `host` points into this bundle.
  BundlePtr bundle;
  WorkerPassView host;
  BasicWorkerPass<ArrayOnGpu> device;
  /// `device` holds its values once this event has happened.
  c10::Event uploaded;
};

/// A cache in a GPU's memory. Its steps only enqueue, unless the group goes through the host.
class GpuCache final : public PassCache {
 public:
  /// All arguments must outlive the cache.
  GpuCache(const Gpu& gpu, const PrefetchedPass& pass, const TableClient& source,
           Communicator& workers, bool trains, const std::atomic<bool>& stop);

  void pull(const PassStep& step, const at::Tensor& pooled) override;
  void fill(const PassStep& step, const ModelInputs& inputs) const override;
  void push(const PassStep& step, const at::Tensor& gradients) override;
  void write_back() const override;

  /// Counts the scores of the worker's `logits` in the whole pass, which are undefined if it had no
  /// examples. Returns `ScoreAccumulator` counters, and a flag for a NaN logit.
  std::pair<at::Tensor, at::Tensor> count_scores(const at::Tensor& logits, int buckets) const;

  /// Copies the tensors to pinned memory, and waits for all work that is enqueued. It throws if a
  /// collective has failed, since the values are then garbage.
  std::vector<at::Tensor> download(std::vector<at::Tensor> tensors) const;

 private:
  at::Tensor new_rows(int64_t count) const;
  at::Tensor exchange(const at::Tensor& sent, const std::vector<int64_t>& to,
                      const std::vector<int64_t>& from);
  void call_on_bags(const char* name, const Bags& bags, std::vector<c10::IValue> rest) const;

  const Gpu& gpu_;
  const WorkerPassView& host_;
  const BasicWorkerPass<ArrayOnGpu>& device_;
  const std::atomic<bool>& stop_;
};

}  // namespace tugline
