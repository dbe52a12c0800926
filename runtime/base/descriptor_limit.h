#pragma once

#include <optional>
#include <string>

/// The limit on a process's open files.
namespace tugline {

/// Throws a CONFIG error that names the limit, unless `count` more descriptors can be opened.
/// `user` names what needs them, such as "rank 0 of 4".
void require_descriptors(int count, const std::string& user);

/// If an error message from the system or a library says that descriptors have run out, returns
/// that message with the limit and how to raise it.
std::optional<std::string> with_descriptor_limit(const std::string& message);

}  // namespace tugline
