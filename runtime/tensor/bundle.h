#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "messages/tensor.pb.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

struct TensorBundle {
  std::vector<at::Tensor> tensors;
  /// Send the whole of each storage, and not only the range that the tensors cover.
  bool whole_storages = false;
  /// The sender may write to the tensors before the receiver has them.
  bool may_change = false;
  /// Either empty, or one entry for each tensor.
  std::vector<pb::TensorMeta> metas = {};
};

inline BundlePtr make_bundle(std::vector<at::Tensor> tensors) {
  return std::make_shared<TensorBundle>(TensorBundle{std::move(tensors)});
}

/// The alignment that a payload needs.
inline constexpr size_t kPayloadAlignment = 64;

/// Serialises tensors as a header and a payload. Strides, aliasing and the offset within a cache
/// line are all preserved, because each can decide which kernel runs, and so change the result's
/// bits. The writer keeps the tensors' memory alive.
class BundleWriter {
 public:
  explicit BundleWriter(const TensorBundle& bundle, size_t alignment = kPayloadAlignment);

  const pb::BundleHeader& header() const& { return header_; }
  pb::BundleHeader header() && { return std::move(header_); }
  size_t payload_size() const { return payload_size_; }
  void write_payload(std::byte* payload) const;
  /// Returns the payload as non-empty ranges of the tensors' own memory, for a gathering write.
  std::vector<std::span<const std::byte>> pieces() const;
  /// Like `write_payload`, into a tensor of bytes. Either side may be on a GPU; it does not wait.
  void copy_payload(const at::Tensor& payload) const;

 private:
  void check_on_host() const;

  pb::BundleHeader header_;
  std::vector<c10::Storage> storages_;
  std::vector<const std::byte*> span_sources_;
  size_t payload_size_ = 0;
};

/// Returns tensors that view `payload` without a copy and keep `owner` alive. Throws if the header
/// reaches outside the payload, or contradicts itself.
BundlePtr read_bundle(const pb::BundleHeader& header, std::span<std::byte> payload,
                      const std::shared_ptr<void>& owner);

/// As above, for a payload that is a tensor of bytes on any device.
BundlePtr read_bundle(const pb::BundleHeader& header, const at::Tensor& payload);

}  // namespace tugline
