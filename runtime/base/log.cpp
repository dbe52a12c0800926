#include "runtime/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
// The library has its sinks compiled only for its own locks.
#include <spdlog/sinks/stdout_sinks-inl.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "runtime/base/crash_handler.h"
#include "runtime/base/flight_recorder.h"
#include "runtime/base/forks.h"

namespace tugline::log {
namespace {

static_assert(static_cast<int>(Level::kTrace) == spdlog::level::trace &&
              static_cast<int>(Level::kWarning) == spdlog::level::warn);

/// Replaces spdlog's own mutex, which a forked child may inherit locked.
struct StderrLock {
  using mutex_t = ForkSafeMutex<>;

  static mutex_t& mutex() {
    static mutex_t instance;
    return instance;
  }
};

spdlog::logger* make_logger() {
  auto* logger =
      new spdlog::logger("tugline", std::make_shared<spdlog::sinks::stderr_sink<StderrLock>>());
  logger->set_pattern("%H:%M:%S.%f tugline %l %v");
  logger->set_level(spdlog::level::warn);
  const char* setting = std::getenv("TUGLINE_LOG");
  std::string name = setting != nullptr ? setting : "";
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto level = spdlog::level::from_str(name);
  if (level != spdlog::level::off || name == "off") {
    logger->set_level(level);
  } else if (!name.empty()) {
    logger->warn("TUGLINE_LOG is '{}'; use trace, debug, info, warning or off", setting);
  }
  return logger;
}

spdlog::logger& logger() {
  // Never destroyed: actor threads may still log while the process exits.
  static auto* const instance = make_logger();
  return *instance;
}

bool is_shown(Level level) {
  return logger().should_log(static_cast<spdlog::level::level_enum>(level));
}

}  // namespace

bool enabled(Level level) { return level >= Level::kInfo || is_shown(level); }

void write(Level level, int rank, std::string_view actor, const std::string& message) {
  // A line that is shown already reaches a node's flight recorder through standard error.
  if (!is_shown(level) || !crash_handler::is_listening())
    flight_recorder::add(cat("[", actor, "] ", message, "\n"));
  logger().log(static_cast<spdlog::level::level_enum>(level), "[rank {}] [{}] {}",
               rank == kNoRank ? "?" : std::to_string(rank), actor, message);
}

void announce(const std::string& message) {
  if (is_shown(Level::kWarning)) std::fputs(cat("tugline: ", message, "\n").c_str(), stderr);
}

}  // namespace tugline::log
