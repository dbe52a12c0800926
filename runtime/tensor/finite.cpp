#include "runtime/tensor/finite.h"

#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <limits>

namespace tugline {
namespace {

constexpr int64_t kElementsForAThread = 1 << 16;
constexpr int64_t kBlock = 256;

/// Returns the tensor's floating-point values as reals, or an undefined tensor if it has none.
at::Tensor reals_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor;
  if (values.is_complex()) values = at::view_as_real(values.resolve_conj());
  return values.is_floating_point() && values.numel() > 0 ? values : at::Tensor();
}

/// One pass with no temporary, where libtorch's `isfinite` takes four with three.
template <class Bits>
bool lacks_full_exponent(const at::Tensor& dense, Bits exponent) {
  const auto* bytes = static_cast<const std::byte*>(dense.const_data_ptr());
  // Adding this to an all-ones exponent, and to no other, carries into the sign bit.
  const auto lowest = static_cast<Bits>(exponent & ~(exponent << 1U));
  std::atomic<bool> is_finite = true;
  at::parallel_for(0, dense.numel(), kElementsForAThread, [&](int64_t begin, int64_t end) {
    const auto carry_at = [&](int64_t index) {
      Bits bits = 0;
      std::memcpy(&bits, bytes + index * sizeof(Bits), sizeof(Bits));
      return static_cast<Bits>((bits & exponent) + lowest);
    };
    Bits carries = 0;
    // The compiler vectorises a loop whose length it knows.
    for (; begin + kBlock <= end; begin += kBlock) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kBlock; ++i) carries |= carry_at(begin + i);
    }
    for (; begin < end; ++begin) carries |= carry_at(begin);
    if (carries >> (std::numeric_limits<Bits>::digits - 1) != 0) is_finite = false;
  });
  return is_finite;
}

bool is_finite_on_host(const at::Tensor& reals) {
  const at::Tensor dense = reals.is_non_overlapping_and_dense() ? reals : reals.contiguous();
  switch (dense.scalar_type()) {
    case at::kFloat:
      return lacks_full_exponent<uint32_t>(dense, 0x7f800000U);
    case at::kDouble:
      return lacks_full_exponent<uint64_t>(dense, 0x7ff0000000000000U);
    case at::kBFloat16:
      return lacks_full_exponent<uint16_t>(dense, 0x7f80U);
    default:
      return lacks_full_exponent<uint16_t>(dense.to(at::kHalf), 0x7c00U);
  }
}

}  // namespace

std::optional<size_t> first_not_finite(const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> on_device;
  std::vector<size_t> places;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor reals = reals_of(tensors[i]);
    if (!reals.defined()) continue;
    if (reals.is_cpu() && !is_finite_on_host(reals)) return i;
    if (reals.is_cpu()) continue;
    on_device.push_back(reals);
    places.push_back(i);
  }
  if (on_device.empty()) return std::nullopt;
  const at::Tensor peaks =
      at::stack(at::_foreach_norm(on_device, std::numeric_limits<double>::infinity())).cpu();
  if (is_finite_on_host(peaks)) return std::nullopt;
  return places.at(peaks.isfinite().logical_not().nonzero()[0].item<int64_t>());
}

bool has_nan(const at::Tensor& tensor) {
  const at::Tensor reals = reals_of(tensor);
  return reals.defined() && reals.isnan().any().item<bool>();
}

}  // namespace tugline
