#include "runtime/base/checksum.h"

#include <fcntl.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cerrno>
#include <system_error>
#include <vector>

#include "runtime/base/file_descriptor.h"

namespace tugline {
namespace {

// The buffer is small enough to stay in the L2 cache between the read and the hash.
constexpr size_t kChecksumBufferBytes = size_t{256} << 10;

}  // namespace

uint64_t checksum_of(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

uint64_t checksum_of_file(const std::filesystem::path& path) {
  const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.get() < 0) throw std::system_error(errno, std::generic_category());
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  std::vector<char> buffer(kChecksumBufferBytes);
  while (const ssize_t got = ::read(file.get(), buffer.data(), buffer.size())) {
    if (got < 0 && errno != EINTR) throw std::system_error(errno, std::generic_category());
    if (got > 0) XXH3_64bits_update(&state, buffer.data(), got);
  }
  return XXH3_64bits_digest(&state);
}

}  // namespace tugline
