#include "runtime/rank/termination.h"

#include <atomic>
#include <chrono>
#include <csignal>

namespace tugline {
namespace {

constexpr std::chrono::minutes kTimeForALastSave{2};

std::atomic<bool> has_had_sigterm = false;

}  // namespace

void defer_termination() {
  static_cast<void>(std::signal(SIGTERM, [](int) { has_had_sigterm = true; }));
}

bool is_terminating() { return has_had_sigterm; }

void terminate_if_overdue() {
  if (!has_had_sigterm) return;
  static const auto noticed = std::chrono::steady_clock::now();
  if (std::chrono::steady_clock::now() - noticed < kTimeForALastSave) return;
  static_cast<void>(std::signal(SIGTERM, SIG_DFL));
  static_cast<void>(std::raise(SIGTERM));
}

}  // namespace tugline
