#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tugline {

/// Some examples of a click log, row by row.
struct Examples {
  size_t rows() const { return labels.size(); }
  /// Without the ids.
  size_t bytes() const;
  /// All of its rows must come from one reading.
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

/// One reading of some files, in order. One thread uses it at a time, and that may be any.
class ExampleSource {
 public:
  ExampleSource() = default;
  ExampleSource(const ExampleSource&) = delete;
  ExampleSource& operator=(const ExampleSource&) = delete;
  virtual ~ExampleSource() = default;

  /// Some examples, at most some megabytes; none at the end.
  virtual std::optional<Examples> next() = 0;
};

}  // namespace tugline
