#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

namespace tugline {

/// One range of addresses for the large tensors of a process. A block goes into the lowest hole
/// that fits, and a freed block merges with its neighbours. So the memory that a backward pass
/// frees serves tensors of any size, and a repeated step touches no new page.
///
/// If the holes would raise the resident memory much above the most that was live at once, their
/// pages go back to the system. Any thread may call it.
class Arena {
 public:
  /// The unit in which memory is made resident and given back: a huge page.
  static constexpr size_t kPageBytes = size_t{2} << 20;

  /// Returns the process's arena, which is never destroyed.
  static Arena& shared();

  /// Reserves addresses only. If the system refuses them, the arena has no room.
  explicit Arena(size_t capacity_bytes);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Returns a block that is aligned as libtorch's are, or null if there is no room.
  void* take(size_t bytes);
  void give(void* block);
  bool contains(const void* block) const {
    return reinterpret_cast<uintptr_t>(block) - reinterpret_cast<uintptr_t>(base_) < capacity_;
  }

  /// Gives back the idle pages that have not been used since the last call.
  void trim();

  /// While it has no user, the arena keeps no idle page.
  void add_user();
  void remove_user();

  size_t live_bytes() const;
  size_t resident_bytes() const;

 private:
  struct Hole {
    size_t begin;
    size_t end;
  };
  enum class Page : uint8_t { kAbsent, kUsedBeforeTrim, kUsed };

  /// Returns false if the system has no memory for the range.
  bool make_resident(size_t begin, size_t end);
  /// Gives back idle pages that are at most as recent as `newest`, until `resident_bytes` are left.
  void release(size_t resident_bytes, Page newest);

  std::byte* base_ = nullptr;
  size_t capacity_ = 0;
  mutable std::mutex mutex_;
  /// In the order of their addresses.
  std::vector<Hole> holes_;
  /// The pages that have ever been used. Later ones are not accessible yet.
  std::vector<Page> pages_;
  size_t resident_ = 0;
  size_t live_ = 0;
  /// The most that was live since the last trim, and between the two before that.
  size_t peak_ = 0;
  size_t earlier_peak_ = 0;
  int users_ = 0;
};

}  // namespace tugline
