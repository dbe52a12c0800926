#include "runtime/tensor/buffer_pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>

#include <algorithm>
#include <bit>

#include "runtime/base/error.h"

namespace tugline {
namespace {

// Sizes are counted in units and rounded to 8 steps for each doubling, which wastes under 1/8.
constexpr size_t kUnitBytes = 64;
constexpr int kStepBits = 3;
constexpr size_t kSteps = size_t{1} << kStepBits;

size_t class_bytes(size_t size_class) {
  if (size_class < kSteps) return size_class * kUnitBytes;
  return ((kSteps + size_class % kSteps) * kUnitBytes) << (size_class / kSteps - 1);
}

size_t largest_class_within(size_t bytes) {
  const size_t units = bytes / kUnitBytes;
  if (units < kSteps) return units;
  const size_t shift = std::bit_width(units) - 1 - kStepBits;
  return shift * kSteps + (units >> shift);
}

thread_local BufferPool* this_threads_pool = nullptr;

class PoolingAllocator final : public c10::Allocator {
 public:
  static void install() {
    static const bool installed = [] {
      original = c10::GetCPUAllocator();
      c10::SetCPUAllocator(new PoolingAllocator);
      return true;
    }();
    static_cast<void>(installed);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (this_threads_pool == nullptr || bytes == 0) return original->allocate(bytes);
    void* buffer = this_threads_pool->take(bytes);
    return {buffer, buffer, &release, c10::kCPU};
  }

  // oneDNN frees its scratch memory by bare pointer, on any thread.
  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  static void release(void* buffer) {
    if (this_threads_pool != nullptr && buffer != nullptr) {
      this_threads_pool->give(buffer);
    } else if (Arena::shared().contains(buffer)) {
      Arena::shared().give(buffer);
    } else {
      original->raw_deleter()(buffer);
    }
  }

  static inline c10::Allocator* original = nullptr;
};

}  // namespace

BufferPool::BufferPool(bool uses_arena) : uses_arena_(uses_arena) {
  TUGLINE_CHECK(this_threads_pool == nullptr, "this thread already has a buffer pool");
  PoolingAllocator::install();
  this_threads_pool = this;
  if (uses_arena_) arena_.add_user();
}

BufferPool::~BufferPool() {
  this_threads_pool = nullptr;
  if (uses_arena_) arena_.remove_user();
  for (SizeClass& size_class : classes_) std::ranges::for_each(size_class.idle, c10::free_cpu);
}

void* BufferPool::take(size_t bytes) {
  if (uses_arena_ && bytes >= kSmallestArenaBytes) {
    if (void* block = arena_.take(bytes)) return block;
  }
  const size_t index = largest_class_within(bytes - 1) + 1;
  SizeClass& size_class = classes_[index];
  if (size_class.idle.empty()) return c10::alloc_cpu(std::max(bytes, class_bytes(index)));
  void* buffer = size_class.idle.back();
  size_class.idle.pop_back();
  size_class.untouched = std::min(size_class.untouched, size_class.idle.size());
  return buffer;
}

void BufferPool::give(void* buffer) {
  if (arena_.contains(buffer)) return arena_.give(buffer);
  classes_[largest_class_within(malloc_usable_size(buffer))].idle.push_back(buffer);
}

void BufferPool::trim() {
  if (uses_arena_) arena_.trim();
  for (auto& [idle, untouched] : classes_) {
    const auto end = idle.begin() + static_cast<std::ptrdiff_t>(untouched);
    std::for_each(idle.begin(), end, c10::free_cpu);
    idle.erase(idle.begin(), end);
    untouched = idle.size();
  }
}

size_t BufferPool::idle_bytes() const {
  size_t bytes = 0;
  for (size_t i = 0; i < kClasses; ++i) bytes += classes_[i].idle.size() * class_bytes(i);
  return bytes;
}

}  // namespace tugline
