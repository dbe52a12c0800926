#pragma once

#include <string>

namespace tugline {

/// The environment variable that holds a job's secret. A command line would show it to every user.
inline constexpr const char* kSecretVariable = "TUGLINE_SECRET";

/// Returns a random secret, for a job that starts its own nodes.
std::string new_secret();

/// Returns the secret for ranks that are started separately: that variable's value, or else a file
/// that only this user can read, which the first rank to ask creates.
std::string shared_secret();

/// Returns `shared_secret` for a job that listens or joins at `ip`. Beyond loopback, it throws a
/// CONFIG error unless the variable is set.
std::string secret_for(const std::string& ip);

}  // namespace tugline
