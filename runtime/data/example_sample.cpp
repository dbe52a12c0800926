#include "runtime/data/example_sample.h"

#include <utility>

namespace tugline {

void ExampleSample::add(const Examples& chunk) {
  for (size_t row = 0; row < chunk.rows(); ++row) {
    // Multiples of an irrational number spread evenly over any range or periodic subset of rows.
    constexpr uint64_t kRootOfTwo = 0x6a09e667f3bcc909;
    const uint64_t draw = rows_seen_++ * kRootOfTwo;
    if (draw > threshold_) continue;
    kept_.append(chunk, row);
    kept_.ids.clear();
    draws_.push_back(draw);
    if (kept_.rows() > max_rows_ || kept_.bytes() > max_bytes_) halve();
  }
}

void ExampleSample::halve() {
  threshold_ /= 2;
  const Examples all = std::exchange(kept_, {});
  for (size_t row = 0; row < all.rows(); ++row) {
    if (draws_[row] <= threshold_) kept_.append(all, row);
  }
  std::erase_if(draws_, [this](uint64_t draw) { return draw > threshold_; });
}

}  // namespace tugline
