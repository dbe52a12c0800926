#include "runtime/rank/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <ctime>
#include <string_view>
#include <thread>

#include "runtime/base/crash_handler.h"
#include "runtime/base/error.h"
#include "runtime/base/flight_recorder.h"

namespace tugline {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

void add_inherited(std::vector<std::string>& settings) {
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view inherited = *entry;
    const std::string_view name = inherited.substr(0, inherited.find('=') + 1);
    auto overrides = [&](const std::string& setting) { return setting.starts_with(name); };
    if (std::ranges::none_of(settings, overrides)) settings.emplace_back(inherited);
  }
}

bool is_stopped(pid_t child) {
  siginfo_t state{};
  return waitid(P_PID, child, &state, WSTOPPED | WNOHANG | WNOWAIT) == 0 && state.si_pid == child;
}

}  // namespace

ChildProcess::ChildProcess(std::vector<std::string> command, std::vector<std::string> settings)
    : flight_recorder_(flight_recorder::make_file()) {
  add_inherited(settings);
  const std::vector<char*> arguments = pointers_to(command);
  const std::vector<char*> environment = pointers_to(settings);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t no_signals;
  sigemptyset(&no_signals);
  posix_spawnattr_setsigmask(&attributes, &no_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, flight_recorder_.get(), kFlightRecorderDescriptor);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&actions, kFlightRecorderDescriptor + 1);

  const int error =
      posix_spawn(&pid_, arguments[0], &actions, &attributes, arguments.data(), environment.data());
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  const std::string action = cat("start ", command[0]);
  errno = error;
  check_system_call(error == 0, action.c_str());
}

ChildProcess::~ChildProcess() {
  if (exit_cause_) return;
  kill(pid_, SIGKILL);
  while (!exit_cause_) reap(0);
}

std::optional<std::string> ChildProcess::exit_cause(std::chrono::milliseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  if (!exit_cause_) reap(WNOHANG);
  while (!exit_cause_ && std::chrono::steady_clock::now() < deadline && !is_stopped(pid_)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    reap(WNOHANG);
  }
  return exit_cause_;
}

bool ChildProcess::has_run() {
  clockid_t clock{};
  timespec used{};
  if (clock_getcpuclockid(pid_, &clock) != 0 || clock_gettime(clock, &used) != 0)
    return !is_stopped(pid_);
  const auto total = std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
  return std::exchange(cpu_time_, total) != total;
}

std::string ChildProcess::flight_record() const {
  return flight_recorder::dump_file(flight_recorder_);
}

void ChildProcess::reap(int flags) {
  int status = 0;
  const pid_t reaped = waitpid(pid_, &status, flags);
  if (reaped == pid_) exit_cause_ = crash_handler::describe_wait_status(status);
  // Someone else in this process has waited for it.
  if (reaped < 0 && errno != EINTR) exit_cause_ = "has ended";
}

bool die_with_parent(pid_t parent) {
  check_system_call(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0, "tie this node to its parent");
  return getppid() == parent;
}

}  // namespace tugline
