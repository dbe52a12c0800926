#include "runtime/transport/shared_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "runtime/base/error.h"

namespace tugline {

FileDescriptor make_memory_file(size_t bytes) {
  FileDescriptor file(memfd_create("tugline", MFD_CLOEXEC));
  check_system_call(file.get() >= 0, "create shared memory");
  resize_memory_file(file, bytes);
  return file;
}

void resize_memory_file(const FileDescriptor& file, size_t bytes) {
  check_system_call(ftruncate(file.get(), static_cast<off_t>(bytes)) == 0, "grow shared memory");
}

size_t memory_file_size(const FileDescriptor& file) {
  struct stat status {};
  check_system_call(fstat(file.get(), &status) == 0, "inspect shared memory");
  return static_cast<size_t>(status.st_size);
}

size_t page_size() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

Mapping::Mapping(const FileDescriptor& file, size_t offset, size_t bytes) {
  const size_t file_size = memory_file_size(file);
  TUGLINE_CHECK(offset <= file_size && bytes <= file_size - offset, bytes, " bytes at ", offset,
                " lie outside shared memory of ", file_size);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                       static_cast<off_t>(offset));
  check_system_call(address != MAP_FAILED, "map shared memory");
  bytes_ = {static_cast<std::byte*>(address), bytes};
}

Mapping::~Mapping() { munmap(bytes_.data(), bytes_.size()); }

void Mapping::discard_all_but_first_page() const {
  if (bytes_.size() <= page_size()) return;
  madvise(bytes_.data() + page_size(), bytes_.size() - page_size(), MADV_REMOVE);
}

}  // namespace tugline
