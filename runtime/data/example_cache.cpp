#include "runtime/data/example_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numbers>
#include <numeric>
#include <span>
#include <string>
#include <system_error>
#include <utility>

namespace tugline {
namespace {

// The default shuffle window holds a thousand pages, and a page is still an efficient disk read.
constexpr size_t kRowsInAPage = 256;
constexpr size_t kMaxPageBytes = size_t{16} << 20;

template <class Array>
void put_array(std::string& page, const Array& array) {
  const uint64_t count = array.size();
  page.append(reinterpret_cast<const char*>(&count), sizeof(count));
  page.append(reinterpret_cast<const char*>(array.data()), std::span(array).size_bytes());
}

template <class Array>
Array take_array(std::string_view& page) {
  uint64_t count = 0;
  std::memcpy(&count, page.data(), sizeof(count));
  Array array(count, {});
  const size_t bytes = std::span(array).size_bytes();
  page.copy(reinterpret_cast<char*>(array.data()), bytes, sizeof(count));
  page.remove_prefix(sizeof(count) + bytes);
  return array;
}

template <class Transfer>
void transfer_all(Transfer transfer, int file, std::span<char> bytes, int64_t at) {
  while (!bytes.empty()) {
    const ssize_t done = transfer(file, bytes.data(), bytes.size(), at);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) throw std::system_error(done < 0 ? errno : EIO, std::generic_category());
    bytes = bytes.subspan(done);
    at += done;
  }
}

class PageSource final : public ExampleSource {
 public:
  PageSource(std::shared_ptr<const ExampleCache> cache, size_t pages, size_t first, size_t stride)
      : cache_(std::move(cache)), pages_(pages), left_(pages), next_(first), stride_(stride) {}

  std::optional<Examples> next() override {
    if (left_ == 0) return std::nullopt;
    --left_;
    return cache_->read_page(std::exchange(next_, (next_ + stride_) % pages_));
  }

 private:
  std::shared_ptr<const ExampleCache> cache_;
  size_t pages_;
  size_t left_;
  size_t next_;
  size_t stride_;
};

/// A golden-ratio stride leaves the most even gaps. Among the nearby strides that reach every page,
/// this returns the one whose continued fraction has the smallest terms, like the golden ratio's.
size_t even_stride(size_t pages) {
  constexpr size_t kTried = 64;
  const auto golden = static_cast<size_t>(static_cast<double>(pages) / std::numbers::phi);
  std::pair<size_t, size_t> best{SIZE_MAX, 1};
  for (size_t stride = std::max<size_t>(golden, 1); stride < std::min(golden + kTried, pages);
       ++stride) {
    size_t largest_term = 0;
    for (size_t a = pages, b = stride; b != 0; a = std::exchange(b, a % b))
      largest_term = std::max(largest_term, a / b);
    if (std::gcd(stride, pages) == 1) best = std::min(best, {largest_term, stride});
  }
  return best.second;
}

}  // namespace

ExampleCache::ExampleCache(int file) : file_(fcntl(file, F_DUPFD_CLOEXEC, 0)) {
  if (file_.get() < 0) throw std::system_error(errno, std::generic_category());
}

void ExampleCache::add(const Examples& chunk) {
  for (size_t row = 0; row < chunk.rows(); ++row) {
    open_page_.append(chunk, row);
    if (open_page_.rows() == kRowsInAPage || open_page_.bytes() >= kMaxPageBytes) write_page();
  }
}

void ExampleCache::finish() {
  if (open_page_.rows() > 0) write_page();
}

void ExampleCache::write_page() {
  Examples& rows = open_page_;
  // Most slots hold one key each, and their offsets would be a third of the file.
  const auto is_gap = [](uint32_t offset, uint32_t next) { return next != offset + 1; };
  const bool has_offsets = std::ranges::adjacent_find(rows.offsets, is_gap) != rows.offsets.end();
  std::string page;
  page.reserve(rows.bytes() + 64);
  put_array(page, std::array{rows.slots, rows.dense_width});
  put_array(page, rows.labels);
  put_array(page, rows.weights);
  put_array(page, rows.dense);
  put_array(page, std::span(rows.offsets).first(has_offsets ? rows.offsets.size() : 0));
  put_array(page, rows.keys);
  for (const std::string& id : rows.ids) put_array(page, id);
  transfer_all(pwrite, file_.get(), page, bounds_.back());
  bounds_.push_back(bounds_.back() + std::ssize(page));
  rows = {};
}

Examples ExampleCache::read_page(size_t page) const {
  std::string bytes(bounds_[page + 1] - bounds_[page], '\0');
  transfer_all(pread, file_.get(), bytes, bounds_[page]);
  std::string_view rest = bytes;
  const auto sizes = take_array<std::vector<int>>(rest);
  Examples rows{.slots = sizes[0],
                .dense_width = sizes[1],
                .labels = take_array<std::vector<float>>(rest),
                .weights = take_array<std::vector<float>>(rest),
                .dense = take_array<std::vector<float>>(rest),
                .offsets = take_array<std::vector<uint32_t>>(rest),
                .keys = take_array<std::vector<uint64_t>>(rest)};
  while (!rest.empty()) rows.ids.push_back(take_array<std::string>(rest));
  if (rows.offsets.empty()) {
    rows.offsets.resize(rows.keys.size() + 1);
    std::iota(rows.offsets.begin(), rows.offsets.end(), 0);
  }
  return rows;
}

std::shared_ptr<ExampleSource> ExampleCache::source(std::optional<uint64_t> seed) const {
  const size_t pages = bounds_.size() - 1;
  const bool mixes = seed && pages > 0;
  return std::make_shared<PageSource>(shared_from_this(), pages, mixes ? *seed % pages : 0,
                                      mixes ? even_stride(pages) : 1);
}

Examples HoldOut::take_from(Examples& chunk) {
  // Multiples of this constant spread evenly over any range of rows, and over any periodic subset.
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const Examples all = std::exchange(chunk, {});
  Examples held;
  for (size_t row = 0; row < all.rows(); ++row) {
    const uint64_t draw = ++rows_seen_[all.labels[row] > 0 ? 1 : 0] * kGoldenRatio;
    (static_cast<double>(draw) * 0x1p-64 < fraction_ ? held : chunk).append(all, row);
  }
  return held;
}

}  // namespace tugline
