#pragma once

#include <boost/crc.hpp>

#include <cstdint>
#include <string_view>

namespace tugline {

/// zlib's.
inline uint32_t crc32_of(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

}  // namespace tugline
