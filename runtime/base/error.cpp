#include "runtime/base/error.h"

#include <c10/util/Exception.h>

#include <cerrno>
#include <system_error>

#include "runtime/base/descriptor_limit.h"

namespace tugline {
namespace {

Error system_failure(const std::string& message) {
  const auto explained = with_descriptor_limit(message);
  return {explained ? pb::Failure::CONFIG : pb::Failure::INTERNAL, explained.value_or(message)};
}

}  // namespace

pb::Failure to_failure(const std::exception& error) {
  if (const auto* ours = dynamic_cast<const Error*>(&error)) return ours->failure();
  return system_failure(brief_message(error)).failure();
}

std::string brief_message(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string text =
      from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  // pybind11 appends the frames of an exception that Python raised.
  return text.substr(0, text.find("\n\nAt:\n"));
}

void check_system_call(bool succeeded, const char* action) {
  if (succeeded) return;
  const std::string cause = std::generic_category().message(errno);
  throw system_failure(cat("could not ", action, ": ", cause));
}

}  // namespace tugline
