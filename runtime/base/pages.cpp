#include "runtime/base/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>

#include "runtime/base/error.h"

namespace tugline {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

size_t whole_pages(size_t bytes) {
  static const auto page = static_cast<size_t>(::sysconf(_SC_PAGESIZE));
  return (std::max<size_t>(bytes, 1) + page - 1) / page * page;
}

[[noreturn]] void refuse_pages(size_t bytes) {
  throw Error(pb::Failure::CONFIG, "the system refuses ", bytes,
              " bytes of memory; shrink the table, spread it over more hosts, or lower memory_mb");
}

/// Aligns to a huge page, because mremap to an unaligned address would split huge pages.
std::byte* map_pages(size_t bytes) {
  void* mapped = ::mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) refuse_pages(bytes);
  const size_t before = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  std::byte* start = static_cast<std::byte*>(mapped) + before;
  if (before > 0) ::munmap(mapped, before);
  ::munmap(start + bytes, kHugePage - before);
  return start;
}

/// Table lookups are random, so with small pages nearly every one would miss the TLB.
void prefer_huge_pages(std::byte* start, size_t bytes) {
  if (bytes >= 2 * kHugePage) ::madvise(start, bytes, MADV_HUGEPAGE);
}

}  // namespace

Pages::Pages(size_t bytes) : data_(map_pages(whole_pages(bytes))), size_(whole_pages(bytes)) {
  prefer_huge_pages(data_, size_);
}

Pages::~Pages() { ::munmap(data_, size_); }

void Pages::resize(size_t bytes) {
  bytes = whole_pages(bytes);
  if (bytes < size_) ::munmap(data_ + bytes, size_ - bytes);
  if (bytes > size_) {
    std::byte* target = map_pages(bytes);
    if (::mremap(data_, size_, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, target) == MAP_FAILED) {
      // The kernel may have unmapped `target`, and another thread may have it now: leave it.
      refuse_pages(bytes);
    }
    data_ = target;
    prefer_huge_pages(data_, bytes);
  }
  size_ = bytes;
}

}  // namespace tugline
