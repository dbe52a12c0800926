#include "runtime/base/descriptor_limit.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <cerrno>
#include <system_error>

#include "runtime/base/error.h"

namespace tugline {
namespace {

constexpr const char* kOutOfDescriptors = "out of file descriptors: ";

rlim_t descriptor_limit() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

std::string descriptor_advice() {
  return cat("the process may have ", descriptor_limit(),
             " open files (RLIMIT_NOFILE); raise that with `ulimit -n`");
}

}  // namespace

void require_descriptors(int count, const std::string& user) {
  const rlim_t limit = descriptor_limit();
  int unused = 0;
  for (rlim_t number = 0; number < limit && unused < count; ++number) {
    if (fcntl(static_cast<int>(number), F_GETFD) < 0) ++unused;
  }
  if (unused >= count) return;
  throw Error(pb::Failure::CONFIG, kOutOfDescriptors, user, " needs ", count, " more, and has ",
              unused, " left; ", descriptor_advice());
}

std::optional<std::string> with_descriptor_limit(const std::string& message) {
  if (message.find(kOutOfDescriptors) != std::string::npos) return message;
  // Asio, the standard library and torch throw different exceptions, but all with the same text.
  auto says = [&](int code) {
    return message.find(std::generic_category().message(code)) != std::string::npos;
  };
  if (says(ENFILE)) return cat(kOutOfDescriptors, message, "; raise the host's fs.file-max");
  if (says(EMFILE)) return cat(kOutOfDescriptors, message, "; ", descriptor_advice());
  return std::nullopt;
}

}  // namespace tugline
