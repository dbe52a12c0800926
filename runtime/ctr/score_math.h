#pragma once

#include <cmath>

#include "runtime/base/host_device.h"

/// The arithmetic of one example's scores, for a CPU loop or a GPU thread.
namespace tugline {

struct ClickPrediction {
  double probability;
  double loss;
};

TUGLINE_HOST_DEVICE inline ClickPrediction predict_click(double logit, bool is_positive) {
  const double small = exp(-fabs(logit));
  const double error = is_positive ? -logit : logit;
  return {(logit < 0 ? small : 1) / (1 + small), (error < 0 ? 0 : error) + log1p(small)};
}

}  // namespace tugline
