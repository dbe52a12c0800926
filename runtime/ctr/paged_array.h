#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "runtime/base/pages.h"

namespace tugline {

/// An array of plain values that grows without a copy, and in huge pages.
template <class T>
class PagedArray {
 public:
  T* data() const { return reinterpret_cast<T*>(pages_->data()); }
  size_t size() const { return size_; }
  T* begin() const { return data(); }
  T* end() const { return data() + size_; }
  T& operator[](size_t index) const { return data()[index]; }

  /// Appends `count` zeros, and returns a pointer to the first.
  T* extend(size_t count) {
    size_ += count;
    if (size_ * sizeof(T) > pages_->size()) pages_->resize(2 * size_ * sizeof(T));
    return end() - count;
  }
  void push_back(T value) { *extend(1) = value; }
  void append(std::span<const T> values) { std::ranges::copy(values, extend(values.size())); }

 private:
  std::unique_ptr<Pages> pages_ = std::make_unique<Pages>(1);
  size_t size_ = 0;
};

}  // namespace tugline
