#pragma once

#include <algorithm>
#include <limits>
#include <span>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

/// The passes of batch norm and max pool over one channel of images.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

TUGLINE_SIMD inline Moments moments(const Planes& planes, const float* a, float a_centre,
                                    const float* b, float b_centre) {
  constexpr int64_t kPerPartialSum = 32;
  Moments total{};
  Floats sum{};
  Floats products{};
  int64_t terms = 0;
  for (int64_t plane = 0; plane < planes.count; ++plane) {
    int64_t i = planes.first + plane * planes.stride;
    const int64_t end = i + planes.size;
    for (; i + kSimdWidth <= end; i += kSimdWidth) {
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

TUGLINE_SIMD inline void affine(const Planes& planes, const Affine& given, float* result) {
  const Affine m = given;
  for (int64_t plane = 0; plane < planes.count; ++plane) {
    int64_t i = planes.first + plane * planes.stride;
    const int64_t end = i + planes.size;
    for (; i + kSimdWidth <= end; i += kSimdWidth) {
      store(result + i,
            (load(m.x + i) - m.centre) * m.x_factor + (load(m.y + i) * m.y_factor + m.offset));
    }
    for (; i < end; ++i)
      result[i] = (m.x[i] - m.centre) * m.x_factor + (m.y[i] * m.y_factor + m.offset);
  }
}

TUGLINE_SIMD inline void max_pool(const float* pixels, std::span<const int32_t> offsets,
                                  int64_t count, float* maxima, int32_t* argmax) {
  for (int64_t i = 0; i < count; i += kSimdWidth) {
    Floats largest = Floats{} - std::numeric_limits<float>::infinity();
    Bits winner = ~Bits{};
    for (const int32_t offset : offsets) {
      const Floats next = load(pixels + i + offset);
      const auto wins = (next > largest) | (next != next);  // NOLINT(misc-redundant-expression)
      largest = wins ? next : largest;
      winner = wins ? Bits{} + static_cast<uint32_t>(offset) : winner;
    }
    store(maxima + i, largest);
    std::memcpy(argmax + i, &winner, sizeof winner);
  }
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
