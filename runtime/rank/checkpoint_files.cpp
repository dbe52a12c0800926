#include "runtime/rank/checkpoint_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cerrno>
#include <csignal>
#include <system_error>

#include "runtime/base/checksum.h"
#include "runtime/base/error.h"
#include "runtime/base/file_descriptor.h"

namespace tugline {
namespace {

// A chunk stays in the cache between its hash and its write.
constexpr size_t kWrittenChunkBytes = size_t{1} << 20;

template <class Result>
Result unless_errno(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

const char* name_in_folder(const std::string& name) {
  if (name.find('/') != std::string::npos || name.starts_with('.'))
    throw Error(pb::Failure::CHECKPOINT, "'", name, "' is not the name of a file in the folder");
  return name.c_str();
}

/// It is removed again unless `keep` has returned.
class NewCheckpointFile {
 public:
  explicit NewCheckpointFile(const pb::WriteSnapshot& request)
      : folder_(unless_errno(::open(request.folder().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC))),
        name_(name_in_folder(request.file())) {
    // Another host may have a folder of its own at the same path.
    struct stat marker {};
    unless_errno(::fstatat(folder_.get(), name_in_folder(request.marker()), &marker, 0));
    file_ = FileDescriptor(unless_errno(
        ::openat(folder_.get(), name_, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)));
    XXH3_64bits_reset(&checksum_);
  }
  NewCheckpointFile(const NewCheckpointFile&) = delete;
  NewCheckpointFile& operator=(const NewCheckpointFile&) = delete;
  ~NewCheckpointFile() {
    if (!is_kept_) ::unlinkat(folder_.get(), name_, 0);
  }

  void append(std::string_view bytes) {
    size_ += bytes.size();
    while (!bytes.empty()) {
      const ssize_t count =
          ::write(file_.get(), bytes.data(), std::min(bytes.size(), kWrittenChunkBytes));
      if (count < 0 && errno == EINTR) continue;
      XXH3_64bits_update(&checksum_, bytes.data(), unless_errno(count));
      bytes.remove_prefix(count);
    }
  }

  void keep(pb::WrittenFile& written) {
    unless_errno(::fsync(file_.get()));
    written.set_size(size_);
    written.set_xxh3(XXH3_64bits_digest(&checksum_));
    is_kept_ = true;
  }

 private:
  XXH3_state_t checksum_{};
  FileDescriptor folder_;
  FileDescriptor file_;
  const char* name_;
  size_t size_ = 0;
  bool is_kept_ = false;
};

/// A limit on the size of files must fail the write, and not end the node.
void block_file_size_signal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

pb::WrittenFile write_checkpoint_file(const pb::WriteSnapshot& request,
                                      const std::function<at::Tensor(int entry)>& value_of) {
  block_file_size_signal();
  pb::WrittenFile written;
  try {
    NewCheckpointFile file(request);
    file.append(request.header());
    for (int i = 0; i < request.entries_size(); ++i) {
      const at::Tensor dense = value_of(i).resolve_conj().resolve_neg().contiguous();
      file.append({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
    }
    file.keep(written);
  } catch (const std::exception& error) {
    written.set_refusal(error.what());
  }
  return written;
}

pb::InspectedFiles inspect_files(const pb::InspectFiles& request) {
  pb::InspectedFiles found;
  for (const std::string& path : request.paths()) {
    pb::InspectedFiles::File& file = *found.add_files();
    try {
      // Unlike `stat`, `open` makes NFS ask the server, and shows that the file can be read.
      const FileDescriptor opened(
          unless_errno(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)));
      struct stat status {};
      unless_errno(::fstat(opened.get(), &status));
      if (!S_ISREG(status.st_mode)) continue;
      if (request.with_checksums()) file.set_xxh3(checksum_of_file(path));
      file.set_inode(status.st_ino);
      file.set_size(status.st_size);
      file.set_modified_ns(status.st_mtim.tv_sec * std::nano::den + status.st_mtim.tv_nsec);
    } catch (const std::system_error&) {
      file.Clear();
    }
  }
  return found;
}

}  // namespace tugline
