#include "runtime/base/files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <random>
#include <system_error>

#include "runtime/base/file_descriptor.h"
#include "runtime/base/text.h"

namespace tugline {
namespace {

void check(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

/// A temporary file in the folder of `target`. The destructor unlinks its temporary name.
class TemporaryFile {
 public:
  explicit TemporaryFile(const std::filesystem::path& target)
      : path_(target.parent_path() / cat(".tugline-", std::random_device()(), ".partial")) {}
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() { ::unlink(path_.c_str()); }

  const char* write(std::string_view contents, mode_t mode) const {
    const FileDescriptor file(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
    check(file.get() >= 0);
    while (!contents.empty()) {
      const ssize_t written = ::write(file.get(), contents.data(), contents.size());
      check(written >= 0 || errno == EINTR);
      if (written > 0) contents.remove_prefix(written);
    }
    check(::fsync(file.get()) == 0);
    return path_.c_str();
  }

 private:
  std::filesystem::path path_;
};

}  // namespace

std::string read_file(const std::filesystem::path& path) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  check(file.get() >= 0 && ::fstat(file.get(), &status) == 0);
  if (S_ISDIR(status.st_mode)) throw std::system_error(EISDIR, std::generic_category());
  std::string contents(status.st_size, '\0');
  size_t filled = 0;
  while (filled < contents.size()) {
    const ssize_t got = ::read(file.get(), &contents[filled], contents.size() - filled);
    check(got >= 0 || errno == EINTR);
    if (got == 0) break;
    if (got > 0) filled += got;
  }
  contents.resize(filled);
  return contents;
}

void replace_file(const std::filesystem::path& path, std::string_view contents) {
  const TemporaryFile temporary(path);
  check(::rename(temporary.write(contents, DEFFILEMODE), path.c_str()) == 0);
}

void create_private_file(const std::filesystem::path& path, std::string_view contents) {
  const TemporaryFile temporary(path);
  check(::link(temporary.write(contents, S_IRUSR | S_IWUSR), path.c_str()) == 0 || errno == EEXIST);
}

}  // namespace tugline
