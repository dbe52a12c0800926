#pragma once

#include "cuda/sparse/ordered_sums.h"
#include "runtime/ctr/score_math.h"

/// The kernels that accumulate the metrics, in doubles as the host does.
namespace tugline::gpu {

struct Examples {
  const float* logits;
  const float* labels;
  const float* weights;
  uint32_t count;
};

TUGLINE_HOST_DEVICE inline bool is_nan(float value) { return value != value; }

struct ListBuckets {
  Examples examples;
  int buckets;
  uint64_t* rows;
  uint32_t* places;

  TUGLINE_HOST_DEVICE void operator()(uint32_t example) const {
    places[example] = example;
    rows[example] = kNoRow;
    if (is_nan(examples.logits[example])) return;
    const bool is_positive = examples.labels[example] > 0;
    const double probability = predict_click(examples.logits[example], is_positive).probability;
    rows[example] = static_cast<uint64_t>(probability * buckets) + (is_positive ? buckets + 1 : 0);
  }
};

/// The examples' weights, as `sum_runs` takes them.
struct Weights {
  static constexpr int kPack = 1;
  using Sum = double;
  using Term = float;

  const float* weights;
  double* buckets;
  int width = 1;

  TUGLINE_HOST_DEVICE Sum start(uint64_t row) const { return buckets[row]; }
  TUGLINE_HOST_DEVICE Term load(uint32_t example, uint32_t /*column*/) const {
    return weights[example];
  }
  TUGLINE_HOST_DEVICE void add(Sum& sum, Term term) const { sum += term; }
  TUGLINE_HOST_DEVICE void store(Sum sum, uint32_t /*first*/, uint64_t row,
                                 uint32_t /*column*/) const {
    buckets[row] = sum;
  }
};

/// The totals of an example, or of a range that starts at it. They are reduced in a fixed tree.
struct Totals {
  static constexpr uint32_t kFanIn = 32;

  double* loss;
  double* predicted;
  /// It is kNoRow if there is none.
  uint32_t* first_nan;
};

struct StartTotals {
  Examples examples;
  Totals totals;

  TUGLINE_HOST_DEVICE void operator()(uint32_t example) const {
    const float logit = examples.logits[example];
    const ClickPrediction prediction =
        is_nan(logit) ? ClickPrediction{} : predict_click(logit, examples.labels[example] > 0);
    totals.loss[example] = examples.weights[example] * prediction.loss;
    totals.predicted[example] = examples.weights[example] * prediction.probability;
    totals.first_nan[example] = is_nan(logit) ? example : kNoRow;
  }
};

struct JoinTotals {
  Totals totals;
  size_t count;
  /// The examples that each total covers so far.
  size_t stride;

  TUGLINE_HOST_DEVICE void operator()(uint32_t group) const {
    const size_t first = group * stride * Totals::kFanIn;
    double loss = 0;
    double predicted = 0;
    uint32_t first_nan = kNoRow;
    for (size_t i = 0, at = first; i < Totals::kFanIn && at < count; ++i, at += stride) {
      loss += totals.loss[at];
      predicted += totals.predicted[at];
      if (totals.first_nan[at] < first_nan) first_nan = totals.first_nan[at];
    }
    totals.loss[first] = loss;
    totals.predicted[first] = predicted;
    totals.first_nan[first] = first_nan;
  }
};

struct AddTotals {
  Totals totals;
  uint32_t count;
  Tally tally;

  TUGLINE_HOST_DEVICE void operator()(uint32_t /*only*/) const {
    if (*tally.first_nan == 0 && *totals.first_nan != kNoRow)
      *tally.first_nan = static_cast<int64_t>(tally.values[0]) + *totals.first_nan + 1;
    tally.values[0] += count;
    tally.values[1] += *totals.loss;
    tally.values[2] += *totals.predicted;
  }
};

}  // namespace tugline::gpu
