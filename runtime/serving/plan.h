#pragma once

#include <vector>

#include "messages/export.pb.h"
#include "runtime/serving/graph.h"

namespace tugline {

struct ServingPlan {
  /// These plans do not say yet where the weights come from.
  std::vector<pb::StagePlan> ranks;
  pb::ServingEstimate estimate;
};

/// Shards the model's programs, and cuts them into stages. Weights never change here, so each stage
/// that reads one has a copy. Throws a CONFIG error if the model cannot be served in that layout.
ServingPlan plan_serving(pb::ExportedModel model, const ServingLayout& layout);

}  // namespace tugline
