#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tugline {

/// A chunk of examples from a click log, stored row by row.
struct Examples {
  size_t rows() const { return labels.size(); }
  /// Returns the memory used, not counting the ids.
  size_t bytes() const;
  /// Appends one row. All rows of a chunk must come from the same source.
  void append(const Examples& from, size_t row);

  int slots = 0;
  int dense_width = 0;
  /// 0 or 1. All are 0 in data without labels.
  std::vector<float> labels = {};
  /// Empty if all are 1.
  std::vector<float> weights = {};
  /// rows x dense_width. NaN stands for a missing value.
  std::vector<float> dense = {};
  /// rows x slots + 1. The keys of row r in slot s begin at `offsets[r * slots + s]`; there may be
  /// none. Equal keys are one row of the table, whatever their slots.
  std::vector<uint32_t> offsets = {0};
  std::vector<uint64_t> keys = {};
  /// Empty, or for each row the text by which a dump names it.
  std::vector<std::string> ids = {};
};

/// One pass over some files, in order. Any thread may use it, but only one at a time.
class ExampleSource {
 public:
  ExampleSource() = default;
  ExampleSource(const ExampleSource&) = delete;
  ExampleSource& operator=(const ExampleSource&) = delete;
  virtual ~ExampleSource() = default;

  /// Returns the next chunk, of a few megabytes at most, or nothing at the end.
  virtual std::optional<Examples> next() = 0;
};

}  // namespace tugline
