#pragma once

#include <string>
#include <string_view>

#include "runtime/base/text.h"

/// Lines on standard error, each with its rank and actor. `TUGLINE_LOG` names the lowest level
/// that is shown; the default is "warning". The flight recorder gets them from "info" up in any
/// case.
namespace tugline::log {

enum class Level { kTrace, kDebug, kInfo, kWarning };

/// The rank of a node that has not been given one yet.
inline constexpr int kNoRank = -1;

bool enabled(Level level);
void write(Level level, int rank, std::string_view actor, const std::string& message);

/// What a user who waits wants to know. It is shown if warnings are.
void announce(const std::string& message);

template <class... Parts>
void line(Level level, int rank, std::string_view actor, const Parts&... message) {
  if (enabled(level)) write(level, rank, actor, cat(message...));
}

}  // namespace tugline::log
