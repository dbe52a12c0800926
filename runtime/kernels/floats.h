#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <algorithm>

#include "runtime/kernels/share_work.h"

/// What the kernels share that hand float32 tensors on the CPU to plain loops.
namespace tugline {

/// Contiguous. It spares the dispatcher, which costs more than a small kernel does.
inline at::Tensor new_floats(c10::IntArrayRef sizes) {
  return at::detail::empty_cpu(sizes, at::kFloat);
}

inline const float* floats_of(const at::Tensor& tensor) { return tensor.const_data_ptr<float>(); }

/// Calls `work(begin, end)` for ranges that cover `count` items, on as many threads as that pays
/// for. `cost` is about how many numbers each item touches.
inline void share_ranges(int64_t count, int64_t cost,
                         c10::function_ref<void(int64_t, int64_t)> work) {
  constexpr int64_t kWorthAThread = 1 << 15;
  const int64_t most = std::min(count, count * cost / kWorthAThread);
  const int64_t parts = most > 1 ? std::min<int64_t>(most, at::get_num_threads()) : 1;
  if (parts == 1) return work(0, count);
  share_work(parts, [&](int64_t part) { work(count * part / parts, count * (part + 1) / parts); });
}

}  // namespace tugline
