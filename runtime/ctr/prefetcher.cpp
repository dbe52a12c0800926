#include "runtime/ctr/prefetcher.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "runtime/ctr/gpu_cache.h"

namespace tugline {

Prefetcher::Prefetcher(HandOver hand_over) : hand_over_(std::move(hand_over)) {}
Prefetcher::~Prefetcher() = default;

pb::Done Prefetcher::prefetch(const pb::PrefetchPass& request, const BundlePtr& pass) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const WorkerPassView host = view_of_pass(required(pass));
  if (!gpu_) gpu_ = std::make_unique<Gpu>(request.gpu().index());
  const c10::Device device = gpu_->device();
  const std::vector<at::Tensor> arrays = gpu_->upload(
      pass->tensors,
      c10::Stream::unpack3(request.gpu().compute_stream(), device.index(), device.type()));
  auto prefetched = std::make_shared<PrefetchedPass>(
      PrefetchedPass{request.number(), pass, host, {}, c10::Event(device.type())});
  size_t next = 0;
  prefetched->device.for_each([&](at::Tensor& array) { array = arrays.at(next++); });
  prefetched->uploaded.record(gpu_->transfer_stream());
  hand_over_(std::move(prefetched));
  return {};
}

}  // namespace tugline
