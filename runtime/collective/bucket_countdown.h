#pragma once

#include <unordered_map>
#include <vector>

#include "runtime/collective/bucket.h"

namespace tugline {

/// Counts a run's ops to find out when each bucket is complete. Only the compute thread uses it.
class BucketCountdown {
 public:
  /// Call this only between runs.
  void plan(const std::vector<Bucket>& buckets);
  /// `uses` lists a gradient once for each op of the run that will write or read it.
  void begin(const std::vector<const at::Tensor*>& uses);
  /// Records that one of those ops has run. Returns whether that completed a bucket.
  bool has_used(const at::Tensor* gradient);
  /// Returns how many leading buckets are complete. A bucket of buffers is never complete.
  size_t complete() const;

 private:
  std::unordered_map<const at::Tensor*, size_t> bucket_of_;
  /// These are indexed by bucket.
  std::vector<int64_t> initial_uses_;
  std::vector<int64_t> uses_left_;
};

}  // namespace tugline
