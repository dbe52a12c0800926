#include "runtime/tensor/stored.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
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
  explicit StoredBytes(const pb::StoredTensor& stored)
      : stored_(stored),
        offset_(static_cast<off_t>(stored.offset())),
        file_(::open(stored.path().c_str(), O_RDONLY | O_CLOEXEC)) {
    if (file_.get() < 0) fail(std::generic_category().message(errno));
  }

  void seek(int64_t bytes) { offset_ = static_cast<off_t>(stored_.offset()) + bytes; }

  /// Fills a contiguous tensor with the next bytes.
  const at::Tensor& fill(const at::Tensor& tensor) {
    auto* next = static_cast<char*>(tensor.mutable_data_ptr());
    for (size_t left = tensor.nbytes(); left > 0;) {
      const ssize_t got = ::pread(file_.get(), next, left, offset_);
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) fail(std::generic_category().message(errno));
      if (got == 0) fail("the file ends before the tensor does");
      next += got;
      offset_ += got;
      left -= got;
    }
    return tensor;
  }

 private:
  [[noreturn]] void fail(const std::string& reason) const {
    throw Error(pb::Failure::CONFIG, "cannot read ", stored_.name(), " from ", stored_.path(), ": ",
                reason);
  }

  const pb::StoredTensor& stored_;
  off_t offset_;
  FileDescriptor file_;
};

/// Reads only the slice's own bytes, one contiguous range at a time.
at::Tensor read_slice(const pb::StoredTensor& stored) {
  const pb::Slice& slice = stored.slice();
  std::vector<int64_t> sizes(stored.sizes().begin(), stored.sizes().end());
  const int64_t height = std::exchange(sizes.at(slice.dim()), 0);
  for (const pb::Slice::Range& range : slice.ranges())
    sizes[slice.dim()] += range.end() - range.begin();
  const at::Tensor tensor = at::empty(sizes, parse_dtype(stored.stored_dtype()));
  const int64_t outer = c10::multiply_integers(sizes.begin(), sizes.begin() + slice.dim());
  const int64_t inner = c10::multiply_integers(sizes.begin() + slice.dim() + 1, sizes.end());
  const at::Tensor flat = tensor.view(-1);
  StoredBytes bytes(stored);
  for (int64_t row = 0, filled = 0; row < outer; ++row) {
    for (const pb::Slice::Range& range : slice.ranges()) {
      bytes.seek((row * height + range.begin()) * inner * tensor.element_size());
      filled += bytes.fill(flat.narrow(0, filled, (range.end() - range.begin()) * inner)).numel();
    }
  }
  return tensor.to(parse_dtype(stored.dtype()));
}

}  // namespace

at::Tensor slice_of(const at::Tensor& whole, const pb::Slice& slice) {
  std::vector<at::Tensor> parts;
  for (const pb::Slice::Range& range : slice.ranges())
    parts.push_back(whole.slice(slice.dim(), range.begin(), range.end()));
  return at::cat(parts, slice.dim()).contiguous();
}

at::Tensor read_stored(const pb::StoredTensor& stored) {
  if (stored.has_slice()) return read_slice(stored);
  const c10::IntArrayRef sizes(stored.sizes().data(), stored.sizes().size());
  const c10::IntArrayRef strides(stored.strides().data(), stored.strides().size());
  const c10::ScalarType stored_dtype = parse_dtype(stored.stored_dtype());
  at::Tensor tensor = at::empty_strided(sizes, strides, parse_dtype(stored.dtype()));
  StoredBytes bytes(stored);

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
