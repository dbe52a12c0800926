#pragma once

#include <cmath>
#include <cstdint>

#include "runtime/base/host_device.h"

/// The arithmetic of one row, for a CPU loop or a GPU thread. Each optimiser is a rule with the
/// same static members. `dim` is an argument of its own, so that a loop can make it a constant.
namespace tugline {

struct RowSettings {
  float lr;
  float initial_range;
  uint64_t seed;
};

/// SplitMix64's finaliser. It is one to one.
TUGLINE_HOST_DEVICE inline uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

/// Random numbers that depend only on the seed and the key. Saved tables rely on that for new keys.
class KeyedRandom {
 public:
  TUGLINE_HOST_DEVICE KeyedRandom(uint64_t seed, uint64_t key)
      : state_(scramble(key + scramble(seed + kStep))) {}

  /// Uniform in (0, 1].
  TUGLINE_HOST_DEVICE float next() {
    state_ += kStep;
    return static_cast<float>(static_cast<int32_t>(scramble(state_) >> 40) + 1) * 0x1p-24F;
  }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15ULL;
  uint64_t state_;
};

/// A row of `dim` values, then `kVectors` vectors and `kScalars` scalars of zeroed state.
template <int kVectors, int kScalars>
struct PlainRow {
  TUGLINE_HOST_DEVICE static constexpr int visible(int dim) { return dim; }
  TUGLINE_HOST_DEVICE static constexpr int stored(int dim) {
    return (1 + kVectors) * dim + kScalars;
  }

  TUGLINE_HOST_DEVICE static void create(const RowSettings& settings, int dim, uint64_t key,
                                         float* row) {
    KeyedRandom random(settings.seed, key);
    for (int i = 0; i < dim; ++i) row[i] = (2 * random.next() - 1) * settings.initial_range;
    for (int i = dim; i < stored(dim); ++i) row[i] = 0;
  }
};

struct SgdRule : PlainRow<0, 0> {
  TUGLINE_HOST_DEVICE static void update(const RowSettings& settings, int dim,
                                         float* __restrict__ row,
                                         const float* __restrict__ gradient,
                                         const uint64_t* /*key*/, const int32_t* /*slot*/) {
    for (int i = 0; i < dim; ++i) row[i] -= settings.lr * gradient[i];
  }
};

/// Values, then their sums of squared gradients.
struct AdagradRule : PlainRow<1, 0> {
  static constexpr float kEpsilon = 1e-10F;

  TUGLINE_HOST_DEVICE static void update(const RowSettings& settings, int dim,
                                         float* __restrict__ row,
                                         const float* __restrict__ gradient,
                                         const uint64_t* /*key*/, const int32_t* /*slot*/) {
    for (int i = 0; i < dim; ++i) {
      const float sum = row[dim + i] + gradient[i] * gradient[i];
      row[dim + i] = sum;
      row[i] -= settings.lr * gradient[i] / (sqrtf(sum) + kEpsilon);
    }
  }
};

/// Values, first moments, second moments, and the row's own count of steps.
struct AdamRule : PlainRow<2, 1> {
  static constexpr float kEpsilon = 1e-8F;
  // These are 1 - beta and log(beta), because 0.999 itself is too coarse as a float.
  static constexpr float kRate1 = 0.1F;
  static constexpr float kRate2 = 0.001F;
  static constexpr float kLogBeta1 = -0.10536051565782628F;
  static constexpr float kLogBeta2 = -0.0010005003335835344F;

  TUGLINE_HOST_DEVICE static void update(const RowSettings& settings, int dim,
                                         float* __restrict__ row,
                                         const float* __restrict__ gradient,
                                         const uint64_t* /*key*/, const int32_t* /*slot*/) {
    // The count saturates at 2^24, long after both corrections have become 1.
    const float steps = row[stored(dim) - 1] += 1;
    const float step_size = settings.lr / -expm1f(steps * kLogBeta1);
    const float correction = sqrtf(-expm1f(steps * kLogBeta2));
    for (int i = 0; i < dim; ++i) {
      const float first = row[dim + i] + kRate1 * (gradient[i] - row[dim + i]);
      const float second =
          row[2 * dim + i] + kRate2 * (gradient[i] * gradient[i] - row[2 * dim + i]);
      row[dim + i] = first;
      row[2 * dim + i] = second;
      row[i] -= step_size * first / (sqrtf(second) / correction + kEpsilon);
    }
  }
};

/// PaddlePaddle's row: counters, a weight, and a vector that is zeros below a threshold score.
struct ShowClickRule {
  enum Visible : uint8_t { kShow, kClick, kWeight, kVector };
  /// These offsets count from the end of the vector.
  enum Hidden : uint8_t { kWeightSquares, kVectorSquares, kDeltaScore, kSlot, kHasVector, kHidden };

  static constexpr float kNonClickCoefficient = 0.1F;
  static constexpr float kInitialSquares = 3;
  static constexpr float kBound = 10;
  static constexpr float kVectorThreshold = 10;

  TUGLINE_HOST_DEVICE static constexpr int visible(int dim) { return kVector + dim; }
  TUGLINE_HOST_DEVICE static constexpr int stored(int dim) { return visible(dim) + kHidden; }

  TUGLINE_HOST_DEVICE static float score(float show, float click) {
    return kNonClickCoefficient * (show - click) + click;
  }

  TUGLINE_HOST_DEVICE static void create(const RowSettings& /*settings*/, int dim, uint64_t /*key*/,
                                         float* row) {
    for (int i = 0; i < stored(dim); ++i) row[i] = 0;
    row[visible(dim) + kSlot] = -1;
  }

  /// `slot` may be null. `key` is read only when the vector is created.
  TUGLINE_HOST_DEVICE static void update(const RowSettings& settings, int dim,
                                         float* __restrict__ row, const float* __restrict__ push,
                                         const uint64_t* key, const int32_t* slot) {
    float* hidden = row + visible(dim);
    if (slot != nullptr) hidden[kSlot] = static_cast<float>(*slot);
    row[kShow] += push[kShow];
    row[kClick] += push[kClick];
    hidden[kDeltaScore] += score(push[kShow], push[kClick]);
    const float shows = push[kShow] > 0 ? push[kShow] : 1;
    hidden[kWeightSquares] +=
        ascend(settings.lr, hidden[kWeightSquares], shows, 1, row + kWeight, push + kWeight);
    if (hidden[kHasVector] != 0) {
      hidden[kVectorSquares] +=
          ascend(settings.lr, hidden[kVectorSquares], shows, dim, row + kVector, push + kVector);
    } else if (score(row[kShow], row[kClick]) >= kVectorThreshold) {
      KeyedRandom random(settings.seed, *key);
      for (int i = 0; i < dim; ++i) row[kVector + i] = random.next() * settings.initial_range;
      hidden[kHasVector] = 1;
    }
  }

  /// Returns the score after the decay.
  TUGLINE_HOST_DEVICE static float decay(float rate, float* row) {
    row[kShow] *= rate;
    row[kClick] *= rate;
    return score(row[kShow], row[kClick]);
  }

 private:
  /// Returns the mean square of the pushes per show.
  TUGLINE_HOST_DEVICE static float ascend(float lr, float squares, float shows, int count,
                                          float* __restrict__ values,
                                          const float* __restrict__ push) {
    const float rate = lr * sqrtf(kInitialSquares / (kInitialSquares + squares));
    float sum = 0;
    for (int i = 0; i < count; ++i) {
      const float per_show = push[i] / shows;
      const float value = values[i] + per_show * rate;
      values[i] = value < -kBound ? -kBound : (value > kBound ? kBound : value);
      sum += per_show * per_show;
    }
    return sum / static_cast<float>(count);
  }
};

}  // namespace tugline
