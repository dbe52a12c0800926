#pragma once

#include <sstream>
#include <string>

namespace tugline {

/// Concatenates its arguments as `operator<<` prints them. torch and spdlog bundle different
/// versions of fmt, so code that may be compiled with either uses this instead.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

}  // namespace tugline
