#pragma once

#include <cmath>
#include <map>
#include <random>
#include <vector>

#include "tests/cuda/sparse/device.h"

namespace tugline::gpu::checks {

using Floats = std::vector<float>;
using Indices = std::vector<uint32_t>;

/// Memory on the device. Unless given values, it starts as bytes that no kernel should rely on.
template <class T>
class Array {
 public:
  explicit Array(size_t count) : Array(std::vector<T>(count, garbage())) {}
  /// A `shift` misaligns it for wide packs.
  explicit Array(const std::vector<T>& values, size_t shift = 0)
      : count_(values.size()),
        memory_(static_cast<T*>(allocate((count_ + shift) * sizeof(T)))),
        data_(memory_ + shift) {
    write(values);
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { release(memory_); }

  operator T*() const { return data_; }
  size_t size() const { return count_; }

  void write(const std::vector<T>& values) const {
    copy(data_, values.data(), values.size() * sizeof(T));
    drain();
  }
  std::vector<T> read() const {
    std::vector<T> values(count_);
    copy(values.data(), data_, count_ * sizeof(T));
    drain();
    return values;
  }

 private:
  static T garbage() {
    T value;
    std::memset(&value, 0x7b, sizeof(T));
    return value;
  }

  size_t count_;
  T* memory_;
  T* data_;
};

/// A queue with no more scratch memory than the kernels ask for.
class OwnQueue {
 public:
  explicit OwnQueue(size_t count) : scratch_(scratch_bytes(count)) {}
  operator Queue() const { return {stream, scratch_, scratch_.size()}; }

 private:
  Array<char> scratch_;
};

constexpr uint64_t kSeed = 20240607;

inline std::mt19937_64& generator() {
  static std::mt19937_64 bits(kSeed);
  return bits;
}

inline uint32_t below(size_t end) { return static_cast<uint32_t>(generator()() % end); }
inline float uniform() { return static_cast<float>(below(1 << 24)) * 0x1p-24F; }

/// They have many magnitudes, so that the order of a sum shows in its bits.
inline Floats random_floats(size_t count) {
  Floats values(count);
  for (float& value : values) {
    value = 2 * uniform() - 1;
    value /= static_cast<float>(1 + below(100));
  }
  return values;
}

inline Floats random_labels(size_t count) {
  Floats labels(count);
  for (float& label : labels) label = below(4) == 0 ? 1 : 0;
  return labels;
}

/// Row r comes up in proportion to about 1 / (r + 1).
inline Indices zipf(size_t count, size_t rows) {
  Indices indices(count);
  for (uint32_t& index : indices)
    index = static_cast<uint32_t>(std::pow(static_cast<double>(rows + 1), uniform())) - 1;
  return indices;
}

inline Indices distinct_rows(size_t count, size_t rows) {
  Indices indices(rows);
  for (size_t i = 0; i < rows; ++i) {
    indices[i] = static_cast<uint32_t>(i);
    std::swap(indices[i], indices[below(i + 1)]);
  }
  indices.resize(count);
  return indices;
}

inline Indices with_padding(Indices indices) {
  for (uint32_t& index : indices) index = below(20) == 0 ? kNoRow : index;
  return indices;
}

inline void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

/// With no `tolerance`, the bits must agree. It is relative for values above 1.
template <class T>
void expect_equal(const char* what, const std::vector<T>& actual, const std::vector<T>& expected,
                  double tolerance = 0) {
  char message[200];
  std::snprintf(message, sizeof(message), "%s has %zu values, not %zu", what, actual.size(),
                expected.size());
  expect(actual.size() == expected.size(), message);
  for (size_t i = 0; i < actual.size(); ++i) {
    const auto got = static_cast<double>(actual[i]);
    const auto wanted = static_cast<double>(expected[i]);
    if (actual[i] == expected[i] && std::signbit(got) == std::signbit(wanted)) continue;
    if (std::abs(got - wanted) < tolerance * std::max(1.0, std::abs(wanted))) continue;
    std::snprintf(message, sizeof(message), "%s[%zu] of %zu is %.17g, not %.17g", what, i,
                  actual.size(), got, wanted);
    expect(false, message);
  }
}

}  // namespace tugline::gpu::checks
