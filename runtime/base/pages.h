#pragma once

#include <cstddef>
#include <utility>

namespace tugline {

/// Zeroed anonymous memory from mmap. A page costs nothing until it is written, growing copies
/// nothing, and shrinking returns memory to the system at once.
class Pages {
 public:
  explicit Pages(size_t bytes);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  /// Keeps the contents that fit, and may move them. If it throws, nothing has changed.
  void resize(size_t bytes);

  void swap(Pages& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

 private:
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace tugline
