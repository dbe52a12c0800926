#pragma once

#include <algorithm>
#include <limits>
#include <span>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

/// Passes over one channel of images: those of a batch norm, and a max pool.
namespace tugline::vector::TUGLINE_LANES_NAME {

TUGLINE_ON_LANES inline Moments moments(const Planes& planes, const float* a, float a_centre,
                                        const float* b, float b_centre) {
  constexpr int64_t kPerPartialSum = 32;
  Moments total{};
  Floats sum{};
  Floats products{};
  int64_t terms = 0;
  for (int64_t plane = 0; plane < planes.count; ++plane) {
    int64_t i = planes.first + plane * planes.stride;
    const int64_t end = i + planes.size;
    for (; i + kLanes <= end; i += kLanes) {
      const Floats x = load(a + i) - a_centre;
      sum += x;
      products += x * (load(b + i) - b_centre);
      if (++terms % kPerPartialSum != 0) continue;
      total = {total.sum + sum_of(sum), total.products + sum_of(products)};
      sum = products = Floats{};
    }
    for (; i < end; ++i) {
      total.sum += a[i] - a_centre;
      total.products += (a[i] - a_centre) * (b[i] - b_centre);
    }
  }
  return {total.sum + sum_of(sum), total.products + sum_of(products)};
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

TUGLINE_ON_LANES inline void pool(const float* pixels, std::span<const int32_t> offsets,
                                  int64_t count, float* maxima, int32_t* winners) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Floats most = Floats{} - std::numeric_limits<float>::infinity();
    Bits winner = ~Bits{};
    for (const int32_t offset : offsets) {
      const Floats next = load(pixels + i + offset);
      const auto wins = (next > most) | (next != next);  // NOLINT(misc-redundant-expression)
      most = wins ? next : most;
      winner = wins ? Bits{} + static_cast<uint32_t>(offset) : winner;
    }
    store(maxima + i, most);
    std::memcpy(winners + i, &winner, sizeof winner);
  }
}

}  // namespace tugline::vector::TUGLINE_LANES_NAME
