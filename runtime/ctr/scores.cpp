#include "runtime/ctr/scores.h"

#include <algorithm>
#include <cmath>

#include "runtime/base/error.h"
#include "runtime/ctr/score_math.h"

namespace tugline {

void ScoreKeeper::add(std::span<const float> logits, std::span<const float> labels,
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

std::vector<double> ScoreKeeper::tally() const {
  std::vector<double> tally{static_cast<double>(examples_), loss_, predicted_};
  tally.insert(tally.end(), negatives_.begin(), negatives_.end());
  tally.insert(tally.end(), positives_.begin(), positives_.end());
  return tally;
}

void ScoreKeeper::add_tally(std::span<const double> tally) {
  TUGLINE_CHECK(tally.size() == kSums + 2 * negatives_.size(), "the tally has other buckets");
  examples_ += static_cast<int64_t>(tally[0]);
  loss_ += tally[1];
  predicted_ += tally[2];
  for (size_t bucket = 0; bucket < negatives_.size(); ++bucket) {
    negatives_[bucket] += tally[kSums + bucket];
    positives_[bucket] += tally[kSums + negatives_.size() + bucket];
  }
}

Scores ScoreKeeper::scores() const {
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
