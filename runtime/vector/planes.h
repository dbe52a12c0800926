#pragma once

#include <algorithm>

#include "runtime/vector/kernels.h"
#include "runtime/vector/lanes.h"

/// The two passes of a batch norm, over one channel.
namespace tugline::vector::TUGLINE_LANES_NAME {

TUGLINE_ON_LANES inline Moments moments(const Planes& planes, const float* a, float a_centre,
                                        const float* b, float b_centre) {
  constexpr int64_t kPerPartialSum = 32 * kLanes;
  Moments total{};
  for (int64_t plane = 0; plane < planes.count; ++plane) {
    int64_t i = planes.first + plane * planes.stride;
    const int64_t end = i + planes.size;
    while (i + kLanes <= end) {
      Floats sum{};
      Floats products{};
      for (const int64_t stop = std::min(end, i + kPerPartialSum); i + kLanes <= stop;
           i += kLanes) {
        const Floats x = load(a + i) - a_centre;
        sum += x;
        products += x * (load(b + i) - b_centre);
      }
      total.sum += sum_of(sum);
      total.products += sum_of(products);
    }
    for (; i < end; ++i) {
      total.sum += a[i] - a_centre;
      total.products += (a[i] - a_centre) * (b[i] - b_centre);
    }
  }
  return total;
}

TUGLINE_ON_LANES inline void mix(const Planes& planes, const Mixture& given, float* result) {
  const Mixture m = given;
  for (int64_t plane = 0; plane < planes.count; ++plane) {
    int64_t i = planes.first + plane * planes.stride;
    const int64_t end = i + planes.size;
    for (; i + kLanes <= end; i += kLanes) {
      store(result + i,
            (load(m.x + i) - m.centre) * m.x_factor + (load(m.y + i) * m.y_factor + m.offset));
    }
    for (; i < end; ++i)
      result[i] = (m.x[i] - m.centre) * m.x_factor + (m.y[i] * m.y_factor + m.offset);
  }
}

}  // namespace tugline::vector::TUGLINE_LANES_NAME
