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
  /// It writes to a copy of the descriptor, whose file must be empty.
  explicit ExampleCache(int file);

  /// These two throw `std::system_error` if the file cannot be written.
  void add(const Examples& chunk);
  void finish();

  /// In the order in which they came, without a seed. With one, the pages of any stretch are
  /// spread evenly over the whole file, so a shuffle of that stretch is like one of all rows.
  std::shared_ptr<ExampleSource> source(std::optional<uint64_t> seed) const;

  Examples read_page(size_t page) const;

 private:
  void write_page();

  FileDescriptor file_;
  /// Where each page begins, and the last ends.
  std::vector<int64_t> bounds_ = {0};
  Examples open_page_;
};

/// Holds out a share of each class's rows, evenly spaced. No seed changes which.
class HoldOut {
 public:
  explicit HoldOut(double share) : share_(share) {}

  /// Leaves the others in `chunk`.
  Examples take_from(Examples& chunk);

 private:
  double share_;
  /// By label.
  std::array<uint64_t, 2> rows_seen_ = {};
};

}  // namespace tugline
