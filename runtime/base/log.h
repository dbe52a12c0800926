#pragma once

#include <string>
#include <string_view>

#include "runtime/base/text.h"

/// Logs lines to standard error, each with its rank and actor. `TUGLINE_LOG` names the lowest level
/// that is shown; the default is "warning". The flight recorder always gets "info" and above.
namespace tugline::log {

enum class Level { kTrace, kDebug, kInfo, kWarning };

/// The rank of a node that has not been given one yet.
inline constexpr int kNoRank = -1;

bool enabled(Level level);
void write(Level level, int rank, std::string_view actor, const std::string& message);

/// Prints a progress message for a waiting user. It is shown whenever warnings are.
void announce(const std::string& message);

template <class... Parts>
void line(Level level, int rank, std::string_view actor, const Parts&... message) {
  if (enabled(level)) write(level, rank, actor, cat(message...));
}

}  // namespace tugline::log
