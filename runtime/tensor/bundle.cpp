#include "runtime/tensor/bundle.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <unordered_map>

#include "runtime/base/error.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/layout.h"
#include "runtime/tensor/selected_rows.h"
#include "runtime/tensor/tensor_meta.h"

namespace tugline {
namespace {

// A span starts at a multiple of every element size, so views of any dtype fit it.
constexpr size_t kWidestElement = 16;
// Most of libtorch's kernels support no more than this.
constexpr int kMaxDimensions = 64;

struct ByteRange {
  const std::byte* base = nullptr;
  size_t begin = std::numeric_limits<size_t>::max();
  size_t end = 0;
  size_t widest_element = 1;
};

void describe(const at::Tensor& tensor, pb::TensorView& view) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    throw Error(pb::Failure::CONFIG, "only dense tensors can cross between stages, and this is a ",
                tensor.toString(), "; name another split");
  }
  if (tensor.dim() > kMaxDimensions) {
    throw Error(pb::Failure::CONFIG, "a tensor of ", tensor.dim(),
                " dimensions cannot be sent; at most ", kMaxDimensions, " can");
  }
  view.set_dtype(std::string(dtype_name(tensor.scalar_type())));
  view.mutable_sizes()->Add(tensor.sizes().begin(), tensor.sizes().end());
  view.mutable_strides()->Add(tensor.strides().begin(), tensor.strides().end());
  view.set_conjugate(tensor.is_conj());
  view.set_negative(tensor.is_neg());
}

c10::Storage borrow(std::span<std::byte> bytes, const std::shared_ptr<void>& owner,
                    c10::Device device) {
  auto release = [](void* held) { delete static_cast<std::shared_ptr<void>*>(held); };
  c10::DataPtr data(bytes.data(), new std::shared_ptr<void>(owner), release, device);
  return {c10::Storage::use_byte_size_t(), bytes.size(), std::move(data)};
}

template <class... Parts>
[[noreturn]] void refuse_tensor(const Parts&... what) {
  throw Error(pb::Failure::INTERNAL, "a received tensor ", what...);
}

bool can_be_negated(c10::ScalarType dtype) {
  constexpr std::array kReal{at::kByte, at::kChar,     at::kShort, at::kInt,   at::kLong,
                             at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  return c10::isComplexType(dtype) || std::ranges::count(kReal, dtype) > 0;
}

c10::ScalarType dtype_of(const pb::TensorView& view) {
  const c10::ScalarType dtype = parse_dtype(view.dtype());
  if (c10::isQIntType(dtype)) refuse_tensor("has the quantized dtype ", view.dtype());
  if (view.conjugate() && !c10::isComplexType(dtype)) {
    refuse_tensor("of ", view.dtype(), " cannot be conjugate");
  }
  if (view.negative() && !can_be_negated(dtype)) {
    refuse_tensor("of ", view.dtype(), " cannot be negative");
  }
  return dtype;
}

/// Whether the byte size of a dense copy fits int64. For strides, libtorch treats a size of 0 as 1.
bool is_countable(c10::IntArrayRef sizes, int64_t element_bytes) {
  int64_t bytes = element_bytes;
  return std::ranges::all_of(sizes, [&](int64_t size) {
    return size >= 0 && !c10::mul_overflows(bytes, std::max<int64_t>(size, 1), &bytes);
  });
}

void check_layout(const pb::TensorView& view, const pb::Span& span, int64_t element_bytes) {
  const c10::IntArrayRef sizes(view.sizes().data(), view.sizes().size());
  const c10::IntArrayRef strides(view.strides().data(), view.strides().size());
  if (sizes.size() != strides.size() || sizes.size() > kMaxDimensions) {
    refuse_tensor("has ", sizes.size(), " sizes and ", strides.size(),
                  " strides, and needs as many of each, at most ", kMaxDimensions);
  }
  if (!is_countable(sizes, element_bytes)) refuse_tensor("has the impossible sizes ", sizes);
  int64_t last = view.offset();
  for (size_t i = 0; i < sizes.size(); ++i) {
    int64_t reach = 0;
    if (strides[i] < 0 ||
        c10::mul_overflows(std::max<int64_t>(sizes[i] - 1, 0), strides[i], &reach) ||
        c10::add_overflows(last, reach, &last)) {
      refuse_tensor("of sizes ", sizes, " has the impossible strides ", strides);
    }
  }
  if (std::ranges::count(sizes, 0) > 0) {
    if (view.offset() != 0) refuse_tensor("is empty, and has the offset ", view.offset());
    return;
  }
  if (view.offset() < 0 || last >= static_cast<int64_t>(span.size()) / element_bytes) {
    refuse_tensor("of sizes ", sizes, ", strides ", strides, " and offset ", view.offset(),
                  " does not fit its ", span.size(), " bytes");
  }
  if (span.offset() % element_bytes != 0) {
    refuse_tensor("of ", view.dtype(), " is misaligned in a span at ", span.offset());
  }
}

at::Tensor view_of(const pb::BundleHeader& header, const std::vector<c10::Storage>& storages,
                   const pb::TensorView& view) {
  if (view.span() >= storages.size()) {
    refuse_tensor("lies in span ", view.span(), ", and there are ", storages.size());
  }
  const auto dtype = c10::scalarTypeToTypeMeta(dtype_of(view));
  check_layout(view, header.spans(static_cast<int>(view.span())),
               static_cast<int64_t>(dtype.itemsize()));
  const c10::IntArrayRef sizes(view.sizes().data(), view.sizes().size());
  const c10::IntArrayRef strides(view.strides().data(), view.strides().size());
  at::Tensor tensor = view_of_memory(storages[view.span()], dtype, sizes, strides, view.offset());
  tensor._set_conj(view.conjugate());
  tensor._set_neg(view.negative());
  return tensor;
}

at::Tensor tensor_of(const pb::BundleHeader& header, const std::vector<c10::Storage>& storages,
                     const pb::TensorView& view) {
  if (!view.has_selected_rows()) {
    return view.dtype().empty() ? at::Tensor() : view_of(header, storages, view);
  }
  const pb::SelectedRows& selection = view.selected_rows();
  if (selection.ids().has_selected_rows()) refuse_tensor("has ids that are selected rows");
  const at::Tensor ids = view_of(header, storages, selection.ids());
  const at::Tensor rows = view_of(header, storages, view);
  std::vector<int64_t> sizes = rows.sizes().vec();
  if (!sizes.empty()) sizes[0] = selection.height();
  if (!is_countable(sizes, rows.element_size())) {
    refuse_tensor("selects from the impossible sizes ", c10::IntArrayRef(sizes));
  }
  return selected_rows(ids, rows, selection.height(), selection.coalesced());
}

/// Each dense tensor that makes up the bundle, with its place in the header.
std::vector<std::pair<at::Tensor, pb::TensorView*>> dense_parts(const TensorBundle& bundle,
                                                                pb::BundleHeader& header) {
  std::vector<std::pair<at::Tensor, pb::TensorView*>> parts;
  parts.reserve(bundle.tensors.size());
  for (const at::Tensor& tensor : bundle.tensors) {
    pb::TensorView* view = header.add_tensors();
    if (!tensor.defined()) continue;
    if (!holds_selected_rows(tensor)) {
      parts.emplace_back(tensor, view);
      continue;
    }
    pb::SelectedRows& rows = *view->mutable_selected_rows();
    rows.set_height(tensor.size(0));
    rows.set_coalesced(tensor.is_coalesced());
    parts.emplace_back(tensor._values(), view);
    parts.emplace_back(tensor._indices(), rows.mutable_ids());
  }
  return parts;
}

}  // namespace

BundleWriter::BundleWriter(const TensorBundle& bundle, size_t alignment) {
  const auto parts = dense_parts(bundle, header_);
  header_.mutable_metas()->Add(bundle.metas.begin(), bundle.metas.end());
  std::vector<ByteRange> ranges;
  std::unordered_map<const c10::StorageImpl*, uint32_t> span_of_storage;
  for (const auto& [tensor, view] : parts) {
    describe(tensor, *view);
    const c10::Storage& storage = tensor.storage();
    const auto [entry, is_new] =
        span_of_storage.try_emplace(storage.unsafeGetStorageImpl(), ranges.size());
    if (is_new) {
      ranges.push_back({.base = static_cast<const std::byte*>(storage.data())});
      storages_.push_back(storage);
    }
    view->set_span(entry->second);
    ByteRange& range = ranges[entry->second];
    range.widest_element = std::max<size_t>(range.widest_element, tensor.itemsize());
    if (bundle.whole_storages) {
      range.begin = 0;
      range.end = storage.nbytes();
    } else if (tensor.numel() > 0) {
      range.begin = std::min(range.begin, first_byte(tensor) / kWidestElement * kWidestElement);
      range.end = std::max(range.end, first_byte(tensor) + reach_bytes(tensor));
    }
  }

  for (ByteRange& range : ranges) {
    range.begin = std::min(range.begin, range.end);
    const std::byte* source = range.base + range.begin;
    // Memory that torch only borrows, such as a mapped file, may be misaligned. It arrives aligned.
    const uintptr_t address =
        reinterpret_cast<uintptr_t>(source) / range.widest_element * range.widest_element;
    const size_t gap = (address - payload_size_) % alignment;
    pb::Span& span = *header_.add_spans();
    span.set_offset(payload_size_ + gap);
    span.set_size(range.end - range.begin);
    payload_size_ = span.offset() + span.size();
    span_sources_.push_back(source);
  }

  for (const auto& [tensor, view] : parts) {
    if (tensor.numel() == 0) continue;
    const size_t offset_bytes = first_byte(tensor) - ranges[view->span()].begin;
    view->set_offset(static_cast<int64_t>(offset_bytes / tensor.itemsize()));
  }
}

void BundleWriter::check_on_host() const {
  for (const c10::Storage& storage : storages_) {
    if (storage.device().is_cpu()) continue;
    throw Error(pb::Failure::CONFIG, "a tensor on ", storage.device(), " must be on the CPU here");
  }
}

void BundleWriter::write_payload(std::byte* payload) const {
  check_on_host();
  for (int i = 0; i < header_.spans_size(); ++i) {
    const pb::Span& span = header_.spans(i);
    std::copy_n(span_sources_[i], span.size(), payload + span.offset());
  }
}

std::vector<std::span<const std::byte>> BundleWriter::pieces() const {
  static constexpr std::array<std::byte, kPayloadAlignment> kPadding{};
  check_on_host();
  std::vector<std::span<const std::byte>> pieces;
  size_t end = 0;
  for (int i = 0; i < header_.spans_size(); ++i) {
    const pb::Span& span = header_.spans(i);
    if (span.offset() > end) pieces.emplace_back(kPadding.data(), span.offset() - end);
    if (span.size() > 0) pieces.emplace_back(span_sources_[i], span.size());
    end = span.offset() + span.size();
  }
  return pieces;
}

void BundleWriter::copy_payload(const at::Tensor& payload) const {
  for (int i = 0; i < header_.spans_size(); ++i) {
    const pb::Span& span = header_.spans(i);
    if (span.size() == 0) continue;
    const size_t begin = span_sources_[i] - static_cast<const std::byte*>(storages_[i].data());
    bytes_in(payload.storage(), payload.storage_offset() + span.offset(), span.size())
        .copy_(bytes_in(storages_[i], begin, span.size()), /*non_blocking=*/true);
  }
}

namespace {

BundlePtr read_on(c10::Device device, const pb::BundleHeader& header, std::span<std::byte> payload,
                  const std::shared_ptr<void>& owner) {
  std::vector<c10::Storage> storages;
  storages.reserve(header.spans_size());
  size_t end = 0;
  for (const pb::Span& span : header.spans()) {
    if (span.offset() > payload.size() || span.size() > payload.size() - span.offset()) {
      throw Error(pb::Failure::INTERNAL, "a received span of ", span.size(), " bytes at ",
                  span.offset(), " does not fit a payload of ", payload.size());
    }
    // Overlap would hide aliasing from libtorch, and multiply the payload when it is passed on.
    if (span.offset() < end) {
      throw Error(pb::Failure::INTERNAL, "a received span starts at ", span.offset(),
                  ", before the last one ends at ", end);
    }
    end = span.offset() + span.size();
    storages.push_back(borrow(payload.subspan(span.offset(), span.size()), owner, device));
  }
  std::vector<at::Tensor> tensors;
  tensors.reserve(header.tensors_size());
  for (const pb::TensorView& view : header.tensors()) {
    tensors.push_back(tensor_of(header, storages, view));
  }
  BundlePtr bundle = make_bundle(std::move(tensors));
  if (header.metas().empty()) return bundle;
  if (header.metas_size() != header.tensors_size()) {
    throw Error(pb::Failure::INTERNAL, header.tensors_size(), " received tensors have ",
                header.metas_size(), " metadata entries");
  }
  bundle->metas.assign(header.metas().begin(), header.metas().end());
  for (int i = 0; i < header.metas_size(); ++i) check_meta(header.metas(i), bundle->tensors[i]);
  return bundle;
}

}  // namespace

BundlePtr read_bundle(const pb::BundleHeader& header, std::span<std::byte> payload,
                      const std::shared_ptr<void>& owner) {
  return read_on(c10::kCPU, header, payload, owner);
}

BundlePtr read_bundle(const pb::BundleHeader& header, const at::Tensor& payload) {
  return read_on(payload.device(), header,
                 {static_cast<std::byte*>(payload.data_ptr()), payload.nbytes()},
                 std::make_shared<at::Tensor>(payload));
}

}  // namespace tugline
