#pragma once

#include <unordered_map>
#include <vector>

#include "runtime/collective/bucket.h"

namespace tugline {

/// Follows a run's ops, to tell which buckets are complete. The compute thread uses it.
class BucketCountdown {
 public:
  /// Between runs.
  void plan(const std::vector<Bucket>& buckets);
  /// `uses` has a gradient once for each op of the run that will write or read it.
  void begin(const std::vector<const at::Tensor*>& uses);
  /// One of those ops has run. Returns whether that has completed a bucket.
  bool has_used(const at::Tensor* gradient);
  /// How many are complete, from the first on. One that holds other state than gradients never is.
  size_t complete() const;

 private:
  std::unordered_map<const at::Tensor*, size_t> bucket_of_;
  /// By bucket.
  std::vector<int64_t> uses_at_rest_;
  std::vector<int64_t> uses_left_;
};

}  // namespace tugline
