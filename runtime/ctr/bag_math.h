#pragma once

#include <cstdint>

#include "runtime/base/host_device.h"

/// The arithmetic of one bag of keys, for a CPU loop or a GPU thread.
namespace tugline {

/// What each key's row counts for in its bag, and the bag's gradient in each row's.
TUGLINE_HOST_DEVICE inline float share_in_bag(uint32_t keys, bool takes_mean) {
  return takes_mean && keys > 0 ? 1 / static_cast<float>(keys) : 1;
}

TUGLINE_HOST_DEVICE inline void add_scaled(float* __restrict sum, const float* __restrict term,
                                           float scale, int width) {
  for (int i = 0; i < width; ++i) sum[i] += scale * term[i];
}

/// Turns a bag's gradient into what its show-click rows are pushed: a show and perhaps a click for
/// each use, and the step downhill for one of `examples`. `shows` undoes the share of a mean.
TUGLINE_HOST_DEVICE inline void count_show(float* gradient, int width, float shows, float label,
                                           float examples) {
  for (int i = 2; i < width; ++i) gradient[i] *= -examples;
  gradient[0] = shows;
  gradient[1] = shows * label;
}

}  // namespace tugline
