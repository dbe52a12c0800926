#pragma once

#include <exception>
#include <string>
#include <utility>

#include "messages/cluster.pb.h"
#include "runtime/base/text.h"

namespace tugline {

/// A failure as an exception. It crosses actors and processes as its `pb::Failure`, and Python
/// raises it as the `tugline.Error` of its kind.
class Error : public std::exception {
 public:
  explicit Error(pb::Failure failure) : failure_(std::move(failure)) {}

  template <class... Parts>
  Error(pb::Failure::Kind kind, const Parts&... message) {
    failure_.set_kind(kind);
    failure_.set_message(cat(message...));
  }

  const char* what() const noexcept override { return failure_.message().c_str(); }
  const pb::Failure& failure() const { return failure_; }

 private:
  pb::Failure failure_;
};

/// Converts an exception to a failure. Exceptions from other libraries become INTERNAL failures, or
/// CONFIG failures if descriptors have run out.
pb::Failure to_failure(const std::exception& error);

/// The message of `error`, without the C++ backtrace that libtorch appends.
std::string brief_message(const std::exception& error);

/// Throws with the text of `errno` unless `succeeded`.
void check_system_call(bool succeeded, const char* action);

}  // namespace tugline

/// Asserts what only a bug in tugline can make false. It stays on in release builds.
#define TUGLINE_CHECK(condition, ...)                                                              \
  do {                                                                                             \
    if (!(condition)) {                                                                            \
      throw ::tugline::Error(::tugline::pb::Failure::INTERNAL, "a bug in tugline: ", __VA_ARGS__); \
    }                                                                                              \
  } while (false)
