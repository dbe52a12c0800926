#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/base/file_descriptor.h"
#include "runtime/data/examples.h"

namespace tugline {

/// Parsed examples in a temporary file, as small pages that can be read in any order.
/// Once `finish` is called it never changes, and any number of sources may read it.
class ExampleCache : public std::enable_shared_from_this<ExampleCache> {
 public:
  /// The cache writes to a duplicate of the descriptor. The file must be empty.
  explicit ExampleCache(int file);

  /// These two throw `std::system_error` if the file cannot be written.
  void add(const Examples& chunk);
  void finish();

  /// Without a seed, the source reads the pages in order. With one, consecutive reads are spread
  /// evenly over the file, so shuffling a window approximates shuffling all rows.
  std::shared_ptr<ExampleSource> source(std::optional<uint64_t> seed) const;

  Examples read_page(size_t page) const;

 private:
  void write_page();

  FileDescriptor file_;
  /// The offset of each page, and then the end of the last.
  std::vector<int64_t> bounds_ = {0};
  Examples open_page_;
};

/// Holds out a fraction of each class's rows, evenly spaced and independent of the seed.
class HoldOut {
 public:
  explicit HoldOut(double fraction) : fraction_(fraction) {}

  /// Returns the held-out rows, and leaves the others in `chunk`.
  Examples take_from(Examples& chunk);

 private:
  double fraction_;
  /// Indexed by label.
  std::array<uint64_t, 2> rows_seen_ = {};
};

}  // namespace tugline
