#pragma once

#include <cstddef>
#include <span>

#include "runtime/base/file_descriptor.h"

namespace tugline {

/// Creates a memfd. It disappears with the last process that holds it, however that process ends,
/// and does not count against the size of /dev/shm.
FileDescriptor make_memory_file(size_t bytes);
void resize_memory_file(const FileDescriptor& file, size_t bytes);
size_t memory_file_size(const FileDescriptor& file);

size_t page_size();

/// A part of such a file, mapped for reading and writing. It does not need the descriptor to stay
/// open. Pages take memory only once they are touched.
class Mapping {
 public:
  /// Throws if the file is too short.
  Mapping(const FileDescriptor& file, size_t offset, size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

  /// A new file holds zeros, so `T` must be valid when all its bytes are zero.
  template <class T>
  T& as() const {
    return *reinterpret_cast<T*>(bytes_.data());
  }

  /// Returns all pages but the first to the system, in every process. They then read as zeros.
  void discard_all_but_first_page() const;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace tugline
