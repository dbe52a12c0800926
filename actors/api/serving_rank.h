#pragma once

#include <functional>
#include <memory>

#include "actors/api/dist_model_config.h"
#include "runtime/serving/request_handle.h"

namespace tugline {

/// The rank of a served model that lives in this process. Any thread may use it.
class ServingRank {
 public:
  ServingRank() = default;
  ServingRank(const ServingRank&) = delete;
  ServingRank& operator=(const ServingRank&) = delete;
  /// Unless it has been closed, the job ends at once.
  virtual ~ServingRank() = default;

  /// The queue keeps alive everything that its handles need.
  virtual std::shared_ptr<RequestQueue> queue() = 0;
  /// By rank. Only rank 0 knows them.
  virtual std::vector<pb::Join> nodes() const = 0;

  /// Waits for the other ranks' callers to close too, and for the runs in flight. Call it once.
  virtual void close() = 0;
};

/// Returns when all ranks have their weights. `config` must come from `completed`.
std::shared_ptr<ServingRank> open_serving_rank(const DistModelConfig& config);

}  // namespace tugline
