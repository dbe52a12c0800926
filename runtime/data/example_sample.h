#pragma once

#include <cstdint>
#include <vector>

#include "runtime/data/examples.h"

namespace tugline {

/// A uniform sample of a stream of any length. It depends on the rows' order and on nothing else.
class ExampleSample {
 public:
  /// Keeps all rows until they exceed either limit, and from then on at least about half of it.
  ExampleSample(size_t max_rows, size_t max_bytes) : max_rows_(max_rows), max_bytes_(max_bytes) {}

  void add(const Examples& chunk);
  /// Returns the sample in the stream's order, without ids.
  const Examples& examples() const { return kept_; }

 private:
  void halve();

  size_t max_rows_;
  size_t max_bytes_;
  Examples kept_;
  /// Each row draws a number, and is kept while that is at most `threshold_`.
  std::vector<uint64_t> draws_;
  uint64_t threshold_ = UINT64_MAX;
  uint64_t rows_seen_ = 0;
};

}  // namespace tugline
