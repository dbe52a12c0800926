#pragma once

#include <memory>
#include <string>
#include <vector>

#include "messages/ctr.pb.h"
#include "runtime/exec/executor.h"

namespace tugline {

/// The names of the optimiser's parameters that get a gradient, in its order.
std::vector<std::string> dense_parameters(const pb::DenseModel& model);

/// Returns which dense shard holds the parameter with that index.
inline size_t dense_shard_of(size_t parameter, size_t shards) { return parameter % shards; }

/// The device on which a model's programs run, and its CUDA graphs.
struct ExecutionTarget {
  c10::Device device = c10::kCPU;
  GraphCache* graphs = nullptr;
};

/// Steps some of a model's dense parameters. `state` must outlive it.
class DenseOptimizer {
 public:
  /// It puts their gradients into `state`, as views of one tensor that has `spare` elements more.
  DenseOptimizer(const pb::DenseModel& model, const std::vector<std::string>& names, int64_t spare,
                 State& state, const ExecutionTarget& target = {});

  const at::Tensor& flat_gradients() const { return flat_; }
  const std::vector<at::Tensor>& gradients() const { return gradients_; }
  std::vector<at::Tensor> weights() const;

  void step();

 private:
  at::Tensor flat_;
  std::vector<at::Tensor> gradients_;
  std::vector<const at::Tensor*> weights_;
  std::unique_ptr<Executor> update_;
};

}  // namespace tugline
