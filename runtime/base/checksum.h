#pragma once

#include <boost/crc.hpp>

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace tugline {

/// XXH3-64, the checksum of the files that we write.
uint64_t checksum_of(std::string_view bytes);

/// The same of a whole file, which it reads through a small buffer. Throws std::system_error.
uint64_t checksum_of_file(const std::filesystem::path& path);

/// zlib's, which older formats have.
inline uint32_t crc32_of(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

}  // namespace tugline
