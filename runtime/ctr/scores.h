#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tugline {

/// Metrics, weighted by example. One that is undefined, such as the AUC of one class, is NaN.
struct Scores {
  int64_t examples = 0;
  double auc = 0;
  double log_loss = 0;
  double predicted_rate = 0;
  double actual_rate = 0;
};

class ScoreAccumulator {
 public:
  /// A probability p counts in bucket floor(p * `buckets`).
  explicit ScoreAccumulator(int buckets) : negatives_(buckets + 1), positives_(buckets + 1) {}

  /// Throws an OP error for a logit that is not a number.
  void add(std::span<const float> logits, std::span<const float> labels,
           std::span<const float> weights);
  Scores scores() const;

  /// Returns its whole state, for `add_counters` of an accumulator with as many buckets.
  std::vector<double> counters() const;
  void add_counters(std::span<const double> counters);
  static int64_t counters_size(int buckets) { return kSums + 2 * (buckets + int64_t{1}); }

 private:
  static constexpr int kSums = 3;

  std::vector<double> negatives_;
  std::vector<double> positives_;
  int64_t examples_ = 0;
  double loss_ = 0;
  double predicted_ = 0;
};

}  // namespace tugline
