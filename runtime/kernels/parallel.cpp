#include "runtime/kernels/parallel.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>

namespace tugline {

void parallel_for(int64_t count, c10::function_ref<void(int64_t)> work) {
  if (count == 1) return work(0);
  std::atomic<int64_t> next = 0;
  auto worker = [&](char**, const int64_t*, int64_t, int64_t) {
    for (int64_t index = next++; index < count; index = next++) work(index);
  };
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), count);
  if (threads <= 1) return worker(nullptr, nullptr, 0, 0);
  // `at::parallel_for` is a template, so our build would have to link the same OpenMP as libtorch.
  const at::Tensor one_each = at::empty({threads}, at::kByte);
  at::TensorIterator::borrowing_nullary_op(one_each).for_each(worker, 1);
}

int64_t useful_threads(int64_t count, int64_t cost) {
  constexpr int64_t kGrainSize = 1 << 15;
  const int64_t limit = std::min(count, count * cost / kGrainSize);
  return limit > 1 ? std::min<int64_t>(limit, at::get_num_threads()) : 1;
}

void parallel_for_ranges(int64_t count, int64_t cost,
                         c10::function_ref<void(int64_t, int64_t)> work) {
  const int64_t parts = useful_threads(count, cost);
  if (parts == 1) return work(0, count);
  parallel_for(parts, [&](int64_t i) { work(count * i / parts, count * (i + 1) / parts); });
}

}  // namespace tugline
