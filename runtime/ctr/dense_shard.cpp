#include "runtime/ctr/dense_shard.h"

#include <optional>

#include "runtime/ctr/dense_optimizer.h"
#include "runtime/ctr/dense_state.h"
#include "runtime/exec/kernel_settings.h"

namespace tugline {

struct DenseShard::Contents {
  State state;
  std::optional<DenseOptimizer> optimizer;
};

DenseShard::DenseShard() : contents_(std::make_unique<Contents>()) {}
DenseShard::~DenseShard() = default;

pb::Done DenseShard::open(const pb::OpenDenseShard& request) {
  set_kernel_threads(1);
  const std::vector<std::string> all = dense_parameters(request.model());
  std::vector<std::string> own;
  for (size_t i = 0; i < all.size(); ++i) {
    if (std::cmp_equal(dense_shard_of(i, request.shards()), request.index())) own.push_back(all[i]);
  }
  contents_->optimizer.emplace(request.model(), own, 0, contents_->state);
  return {};
}

pb::Done DenseShard::store(const pb::StoreState& request, const BundlePtr& tensors) {
  return store_state(contents_->state, request, tensors);
}

Reply<pb::StateTensors> DenseShard::fetch(const pb::FetchState& request) {
  return fetch_state(contents_->state, request);
}

Reply<pb::StateTensors> DenseShard::push(const pb::PushDenseGradients& /*request*/,
                                         const BundlePtr& gradients) {
  std::optional<DenseOptimizer>& optimizer = contents_->optimizer;
  TUGLINE_CHECK(optimizer.has_value(), "a push has reached a dense shard that is not open");
  for (size_t i = 0; i < optimizer->gradients().size(); ++i)
    optimizer->gradients()[i].copy_(required(gradients).tensors.at(i));
  optimizer->step();
  std::vector<at::Tensor> weights = optimizer->weights();
  for (at::Tensor& each : weights) each = each.clone();
  return {.tensors = make_bundle(std::move(weights))};
}

}  // namespace tugline
