#include "runtime/train/step_result.h"

#include <algorithm>

namespace tugline {

StepResult combine(const std::vector<MicroBatchResult>& pieces) {
  StepResult result;
  const bool counts = std::ranges::count(pieces.at(0).names, "loss_sum") > 0;
  double total_count = 0;
  std::map<std::string, double> rows;
  for (const MicroBatchResult& piece : pieces) {
    for (size_t i = 0; i < piece.names.size(); ++i) {
      const std::string& name = piece.names[i];
      const auto value = piece.values.at(i).item<double>();
      if (name == (counts ? "loss_sum" : "loss")) {
        result.loss += value;
      } else if (counts && name == "count") {
        total_count += value;
      } else {
        result.metrics[name] += value * static_cast<double>(piece.rows);
        rows[name] += static_cast<double>(piece.rows);
      }
    }
    result.outputs.insert(result.outputs.end(), piece.values.begin() + std::ssize(piece.names),
                          piece.values.end());
  }
  if (counts) {
    result.divisor = total_count;
    result.loss /= total_count;
  }
  for (auto& [name, sum] : result.metrics) sum /= rows[name];
  return result;
}

}  // namespace tugline
