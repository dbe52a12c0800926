#include "runtime/base/forks.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <functional>
#include <latch>

#include "runtime/base/file_descriptor.h"

namespace tugline {
namespace {

bool holds_in_a_child(const std::function<bool()>& condition) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(condition() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST(Forks, AChildIsNotTheOwningProcess) {
  const OwningProcess home;
  EXPECT_TRUE(holds_in_a_child([&] { return !home.is_current() && OwningProcess().is_current(); }));
  EXPECT_TRUE(home.is_current());
}

TEST(Forks, AChildLosesASocketButNotALaterOneWithItsNumber) {
  const FileDescriptor first(socket(AF_UNIX, SOCK_STREAM, 0));
  const FileDescriptor second(socket(AF_UNIX, SOCK_STREAM, 0));
  auto is_open = [&] { return fcntl(first.get(), F_GETFD) >= 0; };
  close_on_fork(first.get());
  EXPECT_FALSE(holds_in_a_child(is_open));
  EXPECT_TRUE(is_open());
  dup2(second.get(), first.get());
  EXPECT_TRUE(holds_in_a_child(is_open));
}

TEST(Forks, AMutexThatAnotherThreadHeldIsFreeInAChild) {
  ForkSafeMutex<std::recursive_mutex> mutex;
  std::latch held(1);
  std::latch forked(1);
  const std::jthread holder([&] {
    const std::scoped_lock lock(mutex);
    held.count_down();
    forked.wait();
  });
  held.wait();
  EXPECT_TRUE(holds_in_a_child([&] {
    const std::scoped_lock lock(mutex);
    return true;
  }));
  forked.count_down();
}

}  // namespace
}  // namespace tugline
