#include "runtime/tensor/stored.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "runtime/base/error.h"
#include "runtime/base/file_descriptor.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

// A cast goes through a buffer of this size, so that a large tensor is never held twice.
constexpr int64_t kCastElements = int64_t{1} << 18;

class StoredBytes {
 public:
  /// `place` is a `pb::StoredTensor` or a `pb::StoredShard`.
  StoredBytes(const std::string& name, const auto& place)
      : name_(name),
        path_(place.path()),
        start_(static_cast<off_t>(place.offset())),
        file_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
    if (file_.get() < 0) fail(std::generic_category().message(errno));
  }

  /// `position` counts from the tensor's first byte.
  void read(int64_t position, char* target, size_t size) const {
    for (off_t offset = start_ + position; size > 0;) {
      const ssize_t got = ::pread(file_.get(), target, size, offset);
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) fail(std::generic_category().message(errno));
      if (got == 0) fail("the file ends before the tensor does");
      target += got;
      offset += got;
      size -= got;
    }
  }

  /// Fills a contiguous tensor with the next bytes.
  const at::Tensor& fill(const at::Tensor& tensor) {
    read(filled_, static_cast<char*>(tensor.mutable_data_ptr()), tensor.nbytes());
    filled_ += static_cast<int64_t>(tensor.nbytes());
    return tensor;
  }

 private:
  [[noreturn]] void fail(const std::string& reason) const {
    throw Error(pb::Failure::CONFIG, "cannot read ", name_, " from ", path_, ": ", reason);
  }

  const std::string& name_;
  const std::string& path_;
  off_t start_;
  int64_t filled_ = 0;
  FileDescriptor file_;
};

/// The indices that a part of a tensor has along one dimension of the whole, in its own order.
using IndexRanges = std::vector<std::pair<int64_t, int64_t>>;

int64_t count_indices(const IndexRanges& ranges) {
  int64_t count = 0;
  for (const auto& [begin, end] : ranges) count += end - begin;
  return count;
}

/// Returns the indices on each dimension. `part` is a `pb::StoredTensor` or a `pb::StoredShard`.
std::vector<IndexRanges> indices_of(const pb::StoredTensor& whole, const auto& part) {
  std::vector<IndexRanges> indices;
  for (const int64_t size : whole.sizes()) indices.push_back({{0, size}});
  if (part.has_slice()) {
    IndexRanges& sliced = indices.at(part.slice().dim()) = {};
    for (const pb::Slice::Range& range : part.slice().ranges())
      sliced.emplace_back(range.begin(), range.end());
  }
  if (!part.has_rows()) return indices;
  int64_t row = 0;
  for (const auto& [begin, end] : std::exchange(indices.at(0), {})) {
    const int64_t first = std::max(row, part.rows().begin());
    const int64_t last = std::min(row + end - begin, part.rows().end());
    if (first < last) indices[0].emplace_back(begin + first - row, begin + last - row);
    row += end - begin;
  }
  return indices;
}

/// The elements that a stored shard and a wanted part of one tensor have in common.
class Overlap {
 public:
  Overlap(const std::vector<IndexRanges>& source, const std::vector<IndexRanges>& target,
          int64_t element_bytes)
      : dims_(source.size()), block_bytes_(element_bytes) {
    int64_t source_step = element_bytes;
    int64_t target_step = element_bytes;
    for (size_t dim = dims_.size(); dim-- > 0;) {
      dims_[dim] = {runs_of(source[dim], target[dim]), source_step, target_step};
      is_empty_ |= dims_[dim].runs.empty();
      source_step *= count_indices(source[dim]);
      target_step *= count_indices(target[dim]);
    }
    // Trailing dimensions that both have alike are read as one block.
    while (!dims_.empty() && source[dims_.size() - 1] == target[dims_.size() - 1]) {
      block_bytes_ *= count_indices(source[dims_.size() - 1]);
      dims_.pop_back();
    }
  }

  bool is_empty() const { return is_empty_; }

  /// Calls `copy(source, target, size)` for each contiguous range of bytes.
  void for_each_range(const auto& copy, size_t dim = 0, int64_t source = 0,
                      int64_t target = 0) const {
    if (dims_.empty()) return copy(0, 0, block_bytes_);
    const auto& [runs, source_step, target_step] = dims_[dim];
    const bool is_last = dim + 1 == dims_.size();
    for (const Run& run : runs) {
      const int64_t from = source + run.source * source_step;
      const int64_t to = target + run.target * target_step;
      if (is_last) copy(from, to, run.count * block_bytes_);
      for (int64_t i = 0; i < run.count && !is_last; ++i)
        for_each_range(copy, dim + 1, from + i * source_step, to + i * target_step);
    }
  }

 private:
  /// Consecutive indices, by their positions in the two parts.
  struct Run {
    int64_t source;
    int64_t target;
    int64_t count;
  };
  struct Dimension {
    std::vector<Run> runs;
    int64_t source_step = 0;
    int64_t target_step = 0;
  };

  static std::vector<Run> runs_of(const IndexRanges& source, const IndexRanges& target) {
    std::vector<Run> runs;
    int64_t from = 0;
    for (const auto& [source_begin, source_end] : source) {
      int64_t to = 0;
      for (const auto& [target_begin, target_end] : target) {
        const int64_t first = std::max(source_begin, target_begin);
        const int64_t count = std::min(source_end, target_end) - first;
        if (count > 0)
          runs.push_back({from + first - source_begin, to + first - target_begin, count});
        to += target_end - target_begin;
      }
      from += source_end - source_begin;
    }
    return runs;
  }

  std::vector<Dimension> dims_;
  int64_t block_bytes_;
  bool is_empty_ = false;
};

void read_overlap(const pb::StoredTensor& stored, const pb::StoredShard& shard,
                  const std::vector<IndexRanges>& wanted, const at::Tensor& tensor) {
  const Overlap overlap(indices_of(stored, shard), wanted, tensor.element_size());
  if (overlap.is_empty()) return;
  auto* bytes = static_cast<char*>(tensor.mutable_data_ptr());
  if (shard.path().empty()) {
    return overlap.for_each_range([&](int64_t source, int64_t target, int64_t size) {
      shard.data().copy(bytes + target, size, source);
    });
  }
  const StoredBytes file(stored.name(), shard);
  overlap.for_each_range([&](int64_t source, int64_t target, int64_t size) {
    file.read(source, bytes + target, size);
  });
}

/// Reads only the part's own bytes, one contiguous range at a time.
at::Tensor read_part(const pb::StoredTensor& stored) {
  const std::vector<IndexRanges> wanted = indices_of(stored, stored);
  std::vector<int64_t> sizes(wanted.size());
  std::ranges::transform(wanted, sizes.begin(), count_indices);
  const at::Tensor tensor = at::zeros(sizes, parse_dtype(stored.stored_dtype()));
  for (const pb::StoredShard& shard : stored.shards()) read_overlap(stored, shard, wanted, tensor);
  if (stored.shards().empty()) {
    pb::StoredShard whole;
    whole.set_path(stored.path());
    whole.set_offset(stored.offset());
    read_overlap(stored, whole, wanted, tensor);
  }
  const c10::IntArrayRef strides(stored.strides().data(), stored.strides().size());
  const c10::ScalarType dtype = parse_dtype(stored.dtype());
  if (stored.has_slice() || tensor.strides() == strides) return tensor.to(dtype);
  return at::empty_strided(sizes, strides, dtype).copy_(tensor);
}

}  // namespace

at::Tensor slice_of(const at::Tensor& whole, const pb::Slice& slice) {
  std::vector<at::Tensor> parts;
  for (const pb::Slice::Range& range : slice.ranges())
    parts.push_back(whole.slice(slice.dim(), range.begin(), range.end()));
  return at::cat(parts, slice.dim()).contiguous();
}

at::Tensor read_stored(const pb::StoredTensor& stored) {
  if (stored.has_slice() || stored.has_rows() || !stored.shards().empty()) return read_part(stored);
  const c10::IntArrayRef sizes(stored.sizes().data(), stored.sizes().size());
  const c10::IntArrayRef strides(stored.strides().data(), stored.strides().size());
  const c10::ScalarType stored_dtype = parse_dtype(stored.stored_dtype());
  at::Tensor tensor = at::empty_strided(sizes, strides, parse_dtype(stored.dtype()));
  StoredBytes bytes(stored.name(), stored);

  if (!tensor.is_contiguous()) return tensor.copy_(bytes.fill(at::empty(sizes, stored_dtype)));
  if (tensor.scalar_type() == stored_dtype) return bytes.fill(tensor);
  const at::Tensor flat = tensor.view(-1);
  const at::Tensor buffer = at::empty({std::min(flat.numel(), kCastElements)}, stored_dtype);
  for (int64_t done = 0; done < flat.numel(); done += kCastElements) {
    const int64_t count = std::min(flat.numel() - done, kCastElements);
    flat.narrow(0, done, count).copy_(bytes.fill(buffer.narrow(0, 0, count)));
  }
  return tensor;
}

}  // namespace tugline
