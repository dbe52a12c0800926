#include "runtime/kernels/share_work.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <atomic>

namespace tugline {

void share_work(int64_t count, c10::function_ref<void(int64_t)> work) {
  std::atomic<int64_t> next = 0;
  auto take_turns = [&](char**, const int64_t*, int64_t, int64_t) {
    for (int64_t index = next++; index < count; index = next++) work(index);
  };
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), count);
  if (threads <= 1) return take_turns(nullptr, nullptr, 0, 0);
  // `at::parallel_for` is a template, which would need our build to link libtorch's very OpenMP.
  const at::Tensor one_each = at::empty({threads}, at::kByte);
  at::TensorIterator::borrowing_nullary_op(one_each).for_each(take_turns, 1);
}

}  // namespace tugline
