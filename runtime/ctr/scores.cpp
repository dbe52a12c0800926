#include "runtime/ctr/scores.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/ctr/score_math.h"

namespace tugline {

void ScoreAccumulator::add(std::span<const float> logits, std::span<const float> labels,
                           std::span<const float> weights) {
  const auto top = static_cast<double>(negatives_.size() - 1);
  for (size_t i = 0; i < logits.size(); ++i, ++examples_) {
    const double logit = logits[i];
    if (std::isnan(logit)) {
      throw Error(pb::Failure::OP, "the model gives NaN for example ", examples_ + 1,
                  " of this run; if it has diverged, lower the learning rates");
    }
    const bool is_positive = labels[i] > 0;
    const auto [probability, loss] = predict_click(logit, is_positive);
    (is_positive ? positives_ : negatives_)[static_cast<size_t>(probability * top)] += weights[i];
    loss_ += weights[i] * loss;
    predicted_ += weights[i] * probability;
  }
}

std::vector<double> ScoreAccumulator::counters() const {
  std::vector<double> counters{static_cast<double>(examples_), loss_, predicted_};
  counters.insert(counters.end(), negatives_.begin(), negatives_.end());
  counters.insert(counters.end(), positives_.begin(), positives_.end());
  return counters;
}

void ScoreAccumulator::add_counters(std::span<const double> counters) {
  TUGLINE_CHECK(counters.size() == kSums + 2 * negatives_.size(),
                "the score counters have another number of buckets");
  examples_ += static_cast<int64_t>(counters[0]);
  loss_ += counters[1];
  predicted_ += counters[2];
  for (size_t bucket = 0; bucket < negatives_.size(); ++bucket) {
    negatives_[bucket] += counters[kSums + bucket];
    positives_[bucket] += counters[kSums + negatives_.size() + bucket];
  }
}

Scores ScoreAccumulator::scores() const {
  double area = 0;
  double positives = 0;
  double negatives = 0;
  for (size_t bucket = negatives_.size(); bucket-- > 0;) {
    area += negatives_[bucket] * (positives + positives_[bucket] / 2);
    positives += positives_[bucket];
    negatives += negatives_[bucket];
  }
  const double total = positives + negatives;
  return {examples_, area / (positives * negatives), loss_ / total, predicted_ / total,
          positives / total};
}

}  // namespace tugline
