#include "runtime/train/step_result.h"

#include <algorithm>

namespace tugline {

StepResult combine(const std::vector<MicroBatchResult>& micro_batches) {
  StepResult result;
  const bool counts = std::ranges::count(micro_batches.at(0).names, "loss_sum") > 0;
  double total_count = 0;
  std::map<std::string, double> rows;
  for (const MicroBatchResult& micro_batch : micro_batches) {
    for (size_t i = 0; i < micro_batch.names.size(); ++i) {
      const std::string& name = micro_batch.names[i];
      const auto value = micro_batch.values.at(i).item<double>();
      if (name == (counts ? "loss_sum" : "loss")) {
        result.loss += value;
      } else if (counts && name == "count") {
        total_count += value;
      } else {
        result.metrics[name] += value * static_cast<double>(micro_batch.rows);
        rows[name] += static_cast<double>(micro_batch.rows);
      }
    }
    result.outputs.insert(result.outputs.end(),
                          micro_batch.values.begin() + std::ssize(micro_batch.names),
                          micro_batch.values.end());
  }
  if (counts) {
    result.divisor = total_count;
    result.loss /= total_count;
  }
  for (auto& [name, sum] : result.metrics) sum /= rows[name];
  return result;
}

}  // namespace tugline
