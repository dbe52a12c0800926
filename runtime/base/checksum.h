#pragma once

#include <boost/crc.hpp>

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace tugline {

/// XXH3-64, the checksum of the files that we write.
uint64_t checksum_of(std::string_view bytes);

/// The XXH3-64 of a whole file, read through a small buffer. Throws std::system_error.
uint64_t checksum_of_file(const std::filesystem::path& path);

/// zlib's CRC-32, which older file formats use.
inline uint32_t crc32_of(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

}  // namespace tugline
