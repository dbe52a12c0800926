#pragma once

#include <filesystem>
#include <string>
#include <string_view>

/// Whole-file I/O. Each function throws std::system_error, with only the system's reason.
namespace tugline {

std::string read_file(const std::filesystem::path& path);

/// Replaces the file atomically: readers see the old contents or the new, even after a crash.
void replace_file(const std::filesystem::path& path, std::string_view contents);

/// Atomically creates a file that only its owner can read, unless the file already exists.
void create_private_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace tugline
