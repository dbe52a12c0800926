#pragma once

#include <vector>

#include "messages/serving.pb.h"
#include "runtime/serving/graph.h"

namespace tugline {

struct ServingPlan {
  /// They do not say yet where the weights come from.
  std::vector<pb::StagePlan> ranks;
  pb::ServingForecast forecast;
};

/// Shards the model's programs, and cuts them into stages. Weights never change here, so each stage
/// that reads one has its own. Throws a CONFIG error for a model that cannot be served so.
ServingPlan plan_serving(pb::ExportedModel model, const ServingLayout& layout);

}  // namespace tugline
