#pragma once

#include <cstdint>

#include "runtime/base/host_device.h"

/// The arithmetic of one bag of keys, for a CPU loop or a GPU thread.
namespace tugline {

/// The weight of each row in its pooled bag, which also scales the row's gradient.
TUGLINE_HOST_DEVICE inline float share_in_bag(uint32_t keys, bool takes_mean) {
  return takes_mean && keys > 0 ? 1 / static_cast<float>(keys) : 1;
}

TUGLINE_HOST_DEVICE inline void add_scaled(float* __restrict sum, const float* __restrict term,
                                           float scale, int width) {
  for (int i = 0; i < width; ++i) sum[i] += scale * term[i];
}

/// Turns a bag's gradient into a push for show-click rows: the shows, the clicks, and the negative
/// gradient times the batch size, `examples`. `shows` cancels the weight of mean pooling.
TUGLINE_HOST_DEVICE inline void count_show(float* gradient, int width, float shows, float label,
                                           float examples) {
  for (int i = 2; i < width; ++i) gradient[i] *= -examples;
  gradient[0] = shows;
  gradient[1] = shows * label;
}

}  // namespace tugline
