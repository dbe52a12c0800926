#pragma once

#include <optional>
#include <string>

/// The limit on a process's open files.
namespace tugline {

/// Throws a CONFIG error that names the limit, unless `count` more descriptors can be opened.
/// `user` is what needs them, such as "rank 0 of 4".
void require_descriptors(int count, const std::string& user);

/// If a message of the system or of a library says that descriptors have run out: the same, with
/// the limit and the way out.
std::optional<std::string> with_descriptor_limit(const std::string& message);

}  // namespace tugline
