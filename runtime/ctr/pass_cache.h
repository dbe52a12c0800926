#pragma once

#include <ATen/core/Tensor.h>

#include <numeric>
#include <span>
#include <vector>

#include "messages/ctr.pb.h"
#include "runtime/collective/communicator.h"
#include "runtime/ctr/pooling.h"
#include "runtime/ctr/worker_pass.h"
#include "runtime/sparse/table_client.h"

namespace tugline {

/// One step of a `WorkerPassView`.
struct PassStep {
  /// Removes one step from the front of `rest`.
  static PassStep take(WorkerPassView& rest, const pb::TrainerOptions& options, int width);

  int64_t requested() const { return std::reduce(requested_from.begin(), requested_from.end()); }

  int64_t examples;
  int64_t global_examples;
  /// How many rows it requests from each worker, and serves to each.
  std::vector<int64_t> requested_from;
  std::vector<int64_t> served_to;
  std::span<const uint32_t> served;
  Bags bags;
  std::span<const float> labels;
  std::span<const float> weights;
  std::span<const float> dense;
};

/// The dense model's inputs, other than the pooled embeddings.
struct ModelInputs {
  at::Tensor dense;
  at::Tensor labels;
  at::Tensor weights;
};

/// The embedding rows that one worker owns during a pass. All workers make the
/// same calls.
class PassCache {
 public:
  PassCache(const PassCache&) = delete;
  PassCache& operator=(const PassCache&) = delete;
  virtual ~PassCache() = default;

  /// Fills the step's rows of `pooled`, which is [batch, slots, width].
  virtual void pull(const PassStep& step, const at::Tensor& pooled) = 0;
  /// Copies the step's examples into the inputs.
  virtual void fill(const PassStep& step, const ModelInputs& inputs) const = 0;
  /// Updates each row of the global batch once. It may change `gradients`, which is like `pooled`.
  virtual void push(const PassStep& step, const at::Tensor& gradients) = 0;
  virtual void write_back() const = 0;

 protected:
  /// Pulls the rows from the table. The first three arguments must outlive the cache.
  PassCache(const WorkerPassView& pass, const TableClient& source, Communicator& workers,
            bool trains);

  const TableClient& table;
  Communicator& group;
  const pb::TableOptions& options;
  int width;
  at::Tensor keys;
  at::Tensor rows;
};

class HostCache final : public PassCache {
 public:
  HostCache(const WorkerPassView& pass, const TableClient& source, Communicator& workers,
            bool trains);

  void pull(const PassStep& step, const at::Tensor& pooled) override;
  void fill(const PassStep& step, const ModelInputs& inputs) const override;
  void push(const PassStep& step, const at::Tensor& gradients) override;
  void write_back() const override;

 private:
  std::span<const int32_t> slots_;
  GradientMerger merger_;
};

}  // namespace tugline
