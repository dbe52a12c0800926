#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tugline {

/// By the examples' weights. What cannot be said, such as the AUC of one class, is NaN.
struct Scores {
  int64_t examples = 0;
  double auc = 0;
  double log_loss = 0;
  double predicted_rate = 0;
  double actual_rate = 0;
};

class ScoreKeeper {
 public:
  /// A probability p counts in bucket floor(p * `buckets`).
  explicit ScoreKeeper(int buckets) : negatives_(buckets + 1), positives_(buckets + 1) {}

  /// Throws an OP error for a logit that is not a number.
  void add(std::span<const float> logits, std::span<const float> labels,
           std::span<const float> weights);
  Scores scores() const;

  /// All that it has counted, for `add_tally` in a keeper with as many buckets.
  std::vector<double> tally() const;
  void add_tally(std::span<const double> tally);
  static int64_t tally_size(int buckets) { return kSums + 2 * (buckets + int64_t{1}); }

 private:
  static constexpr int kSums = 3;

  std::vector<double> negatives_;
  std::vector<double> positives_;
  int64_t examples_ = 0;
  double loss_ = 0;
  double predicted_ = 0;
};

}  // namespace tugline
