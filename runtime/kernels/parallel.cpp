#include "runtime/kernels/parallel.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <atomic>
#include <map>

namespace tugline {
namespace {

/// `at::parallel_for` is a template, so our build would have to link the same OpenMP as libtorch.
/// An iterator reaches the same threads. It is kept, since making one costs as much as a small op.
at::TensorIterator& one_item_each(int64_t threads) {
  thread_local std::map<int64_t, at::TensorIterator> iterators;
  auto found = iterators.find(threads);
  if (found == iterators.end()) {
    // Nothing reads the items, and the allocator of this thread may not live as long as they do.
    static std::byte unread;
    const at::Tensor items = at::from_blob(&unread, {1}, at::kByte).expand({threads});
    found =
        iterators.emplace(threads, at::TensorIteratorConfig().add_owned_const_input(items).build())
            .first;
  }
  return found->second;
}

}  // namespace

void parallel_for(int64_t count, c10::function_ref<void(int64_t)> work) {
  if (count == 1) return work(0);
  std::atomic<int64_t> next = 0;
  auto worker = [&](char**, const int64_t*, int64_t, int64_t) {
    for (int64_t index = next++; index < count; index = next++) work(index);
  };
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), count);
  if (threads <= 1) return worker(nullptr, nullptr, 0, 0);
  one_item_each(threads).for_each(worker, 1);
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
