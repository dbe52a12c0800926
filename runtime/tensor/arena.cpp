#include "runtime/tensor/arena.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace tugline {
namespace {

// A block starts with its size. A whole cache line keeps the tensor aligned, and shifts tensors
// of equal sizes against each other in the cache.
constexpr size_t kBlockHeaderBytes = 64;
// Holes may add this much to the peak. A page that is given back costs a fault in every step.
constexpr size_t kHoleShareDivisor = 32;
constexpr size_t kHoleAllowanceBytes = 4 * Arena::kPageBytes;

size_t units_covering(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit; }

/// Under a limit on addresses, a reservation would take them from the rest of the process.
size_t reservable_bytes() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return 0;
  return 2 * static_cast<size_t>(::sysconf(_SC_PHYS_PAGES)) * ::sysconf(_SC_PAGESIZE);
}

}  // namespace

Arena& Arena::shared() {
  static Arena* const arena = [] {
    static auto* const made = new Arena(reservable_bytes());
    // A forked child may free tensors, so it must not inherit the holes in mid-change.
    constexpr auto kUnlock = [] { made->mutex_.unlock(); };
    ::pthread_atfork([] { made->mutex_.lock(); }, kUnlock, kUnlock);
    return made;
  }();
  return *arena;
}

Arena::Arena(size_t capacity_bytes) {
  const size_t capacity = capacity_bytes / kPageBytes * kPageBytes;
  if (capacity == 0) return;
  void* mapped =
      ::mmap(nullptr, capacity + kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return;
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kPageBytes;
  base_ = static_cast<std::byte*>(mapped) + before;
  capacity_ = capacity;
  if (before > 0) ::munmap(mapped, before);
  ::munmap(base_ + capacity, kPageBytes - before);
  ::madvise(base_, capacity, MADV_HUGEPAGE);
  holes_.push_back({0, capacity});
}

Arena::~Arena() {
  if (base_ != nullptr) ::munmap(base_, capacity_);
}

void* Arena::take(size_t bytes) {
  if (bytes >= capacity_) return nullptr;
  const size_t size = (units_covering(bytes, kBlockHeaderBytes) + 1) * kBlockHeaderBytes;
  const std::scoped_lock lock(mutex_);
  const auto hole =
      std::ranges::find_if(holes_, [&](const Hole& each) { return each.end - each.begin >= size; });
  const size_t resident_before = resident_;
  if (hole == holes_.end() || !make_resident(hole->begin, hole->begin + size)) return nullptr;
  std::byte* const block = base_ + hole->begin;
  hole->begin += size;
  if (hole->begin == hole->end) holes_.erase(hole);
  live_ += size;
  peak_ = std::max(peak_, live_);
  if (resident_ > resident_before) {
    const size_t peak = std::max(peak_, earlier_peak_);
    release(peak + peak / kHoleShareDivisor + kHoleAllowanceBytes, Page::kUsed);
  }
  std::memcpy(block, &size, sizeof size);
  return block + kBlockHeaderBytes;
}

void Arena::give(void* block) {
  const std::byte* const header = static_cast<std::byte*>(block) - kBlockHeaderBytes;
  size_t size = 0;
  std::memcpy(&size, header, sizeof size);
  const auto begin = static_cast<size_t>(header - base_);

  const std::scoped_lock lock(mutex_);
  auto hole = std::ranges::upper_bound(holes_, begin, {}, &Hole::begin);
  if (hole != holes_.end() && hole->begin == begin + size) {
    hole->begin = begin;
  } else {
    hole = holes_.insert(hole, {begin, begin + size});
  }
  if (hole != holes_.begin() && hole[-1].end == begin) {
    hole[-1].end = hole->end;
    holes_.erase(hole);
  }
  live_ -= size;
  if (users_ == 0) release(0, Page::kUsed);
}

bool Arena::make_resident(size_t begin, size_t end) {
  const size_t end_page = units_covering(end, kPageBytes);
  if (end_page > pages_.size()) {
    const size_t added = (end_page - pages_.size()) * kPageBytes;
    if (::mprotect(base_ + pages_.size() * kPageBytes, added, PROT_READ | PROT_WRITE) != 0)
      return false;
    pages_.resize(end_page, Page::kAbsent);
  }
  for (size_t page = begin / kPageBytes; page < end_page; ++page) {
    if (pages_[page] == Page::kAbsent) resident_ += kPageBytes;
    pages_[page] = Page::kUsed;
  }
  return true;
}

void Arena::release(size_t resident_bytes, Page newest) {
  // The highest holes are the last to be used again.
  for (auto hole = holes_.rbegin(); hole != holes_.rend() && resident_ > resident_bytes; ++hole) {
    const size_t first = units_covering(hole->begin, kPageBytes);
    for (size_t end = std::min(hole->end / kPageBytes, pages_.size());
         end > first && resident_ > resident_bytes; --end) {
      Page& page = pages_[end - 1];
      if (page == Page::kAbsent || page > newest) continue;
      ::madvise(base_ + (end - 1) * kPageBytes, kPageBytes, MADV_DONTNEED);
      page = Page::kAbsent;
      resident_ -= kPageBytes;
    }
  }
}

void Arena::trim() {
  const std::scoped_lock lock(mutex_);
  release(0, Page::kUsedBeforeTrim);
  std::ranges::replace(pages_, Page::kUsed, Page::kUsedBeforeTrim);
  earlier_peak_ = peak_;
  peak_ = live_;
}

void Arena::add_user() {
  const std::scoped_lock lock(mutex_);
  ++users_;
}

void Arena::remove_user() {
  const std::scoped_lock lock(mutex_);
  if (--users_ > 0) return;
  release(0, Page::kUsed);
  earlier_peak_ = peak_ = live_;
}

size_t Arena::live_bytes() const {
  const std::scoped_lock lock(mutex_);
  return live_;
}

size_t Arena::resident_bytes() const {
  const std::scoped_lock lock(mutex_);
  return resident_;
}

}  // namespace tugline
