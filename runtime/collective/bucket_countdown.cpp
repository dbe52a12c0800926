#include "runtime/collective/bucket_countdown.h"

#include <algorithm>

namespace tugline {

void BucketCountdown::plan(const std::vector<Bucket>& buckets) {
  bucket_of_.clear();
  initial_uses_.clear();
  for (const Bucket& bucket : buckets) {
    for (const at::Tensor* tensor : bucket.tensors()) bucket_of_[tensor] = initial_uses_.size();
    initial_uses_.push_back(bucket.holds_gradients() ? 0 : 1);
  }
}

void BucketCountdown::begin(const std::vector<const at::Tensor*>& uses) {
  uses_left_ = initial_uses_;
  for (const at::Tensor* gradient : uses) {
    if (const auto found = bucket_of_.find(gradient); found != bucket_of_.end())
      ++uses_left_[found->second];
  }
}

bool BucketCountdown::has_used(const at::Tensor* gradient) {
  const auto found = bucket_of_.find(gradient);
  return found != bucket_of_.end() && --uses_left_[found->second] == 0;
}

size_t BucketCountdown::complete() const {
  return std::ranges::find_if(uses_left_, [](int64_t left) { return left > 0; }) -
         uses_left_.begin();
}

}  // namespace tugline
