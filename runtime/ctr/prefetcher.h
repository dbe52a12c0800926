#pragma once

#include <functional>
#include <memory>

#include "runtime/rpc/operations.h"

namespace tugline {

class Gpu;
struct PrefetchedPass;

/// Uploads a worker's next pass to its GPU while the current one runs. Its actor owns
/// it.
class Prefetcher {
 public:
  using HandOver = std::function<void(std::shared_ptr<PrefetchedPass>)>;

  explicit Prefetcher(HandOver hand_over);
  ~Prefetcher();

  /// Starts a copy through pinned memory, and hands the pass over without waiting for the copy.
  pb::Done prefetch(const pb::PrefetchPass& request, const BundlePtr& pass);

 private:
  HandOver hand_over_;
  /// It has streams of its own, because the worker's may be capturing a CUDA graph.
  std::unique_ptr<Gpu> gpu_;
};

}  // namespace tugline
