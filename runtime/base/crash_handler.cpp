#include "runtime/base/crash_handler.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>

#include "runtime/base/flight_recorder.h"
#include "runtime/base/text.h"

namespace tugline::crash_handler {
namespace {

// The wait is bounded, because a crash may have taken a lock or a thread that the report needs.
constexpr int kFlushTimeoutMs = 500;
constexpr int kAlive = -1;
constexpr std::array kFatalSignals{SIGSEGV, SIGABRT, SIGBUS,  SIGFPE,  SIGILL,
                                   SIGTRAP, SIGSYS,  SIGTERM, SIGINT,  SIGHUP,
                                   SIGQUIT, SIGXCPU, SIGXFSZ, SIGUSR1, SIGUSR2};

/// A forked child inherits the handlers, but not the thread.
std::atomic<pid_t> listener = 0;
int flush_request = -1;
std::atomic<bool> is_flushed = false;
std::atomic<int> exit_status = kAlive;
std::mutex reporter_mutex;
std::function<void()> wake_reporter;

void forward_stderr(int written, int real_stderr) {
  std::array<char, 4096> buffer{};
  for (ssize_t got = 0; (got = read(written, buffer.data(), buffer.size())) > 0;) {
    std::string_view text(buffer.data(), got);
    flight_recorder::add(text);
    while (!text.empty()) {
      const ssize_t put = write(real_stderr, text.data(), text.size());
      if (put < 0 && errno != EAGAIN) break;
      if (put > 0) text.remove_prefix(put);
      pollfd room{real_stderr, POLLOUT, 0};
      if (put < 0) poll(&room, 1, -1);
    }
  }
}

[[noreturn]] void run_stderr_thread(int written, int real_stderr) {
  pthread_setname_np(pthread_self(), "tugline-stderr");
  std::array<pollfd, 2> watched{{{written, POLLIN, 0}, {flush_request, POLLIN, 0}}};
  while (true) {
    poll(watched.data(), watched.size(), -1);
    eventfd_t requests = 0;
    const bool is_flush_requested = eventfd_read(flush_request, &requests) == 0;
    forward_stderr(written, real_stderr);
    // Standard error has been redirected to another file.
    if ((watched[0].revents & POLLHUP) != 0) watched[0].fd = -1;
    if (!is_flush_requested) continue;
    const std::scoped_lock lock(reporter_mutex);
    const bool must_report = exit_status != kAlive && wake_reporter;
    must_report ? wake_reporter() : report_delivered();
  }
}

/// This function is async-signal-safe.
void record_exit(int wait_status) {
  int alive = kAlive;
  exit_status.compare_exchange_strong(alive, wait_status);
  flush();
}

void on_fatal_signal(int signal) {
  record_exit(W_EXITCODE(0, signal));
  static_cast<void>(std::signal(signal, SIG_DFL));
  static_cast<void>(std::raise(signal));
}

}  // namespace

void listen() {
  const int real_stderr = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  std::array<int, 2> ends{};
  if (real_stderr < 0 || pipe2(ends.data(), O_CLOEXEC) != 0) return;
  flush_request = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  dup2(ends[1], STDERR_FILENO);
  close(ends[1]);

  // A handler must never run on the thread that it waits for.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(run_stderr_thread, ends[0], real_stderr).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  listener = getpid();

  for (const int signal : kFatalSignals) {
    if (std::signal(signal, on_fatal_signal) == SIG_IGN)
      static_cast<void>(std::signal(signal, SIG_IGN));
  }
  on_exit([](int status, void*) { record_exit(W_EXITCODE(status & 0xff, 0)); }, nullptr);
}

bool is_listening() { return listener == getpid(); }

void flush() {
  if (!is_listening()) return;
  is_flushed = false;
  eventfd_write(flush_request, 1);
  for (int waited = 0; waited < kFlushTimeoutMs && !is_flushed; ++waited) poll(nullptr, 0, 1);
}

std::string exit_cause() { return exit_status == kAlive ? "" : describe_wait_status(exit_status); }

std::string describe_wait_status(int wait_status) {
  if (WIFEXITED(wait_status)) return cat("exited with status ", WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  const char* name = sigabbrev_np(signal);
  return cat("was killed by ", name != nullptr ? cat("SIG", name) : cat("signal ", signal),
             signal == SIGKILL ? ", by someone or for lack of memory" : "");
}

Reporter::Reporter(std::function<void()> wake) {
  const std::scoped_lock lock(reporter_mutex);
  wake_reporter = std::move(wake);
}

Reporter::~Reporter() {
  const std::scoped_lock lock(reporter_mutex);
  wake_reporter = nullptr;
}

void report_delivered() { is_flushed = true; }

}  // namespace tugline::crash_handler
