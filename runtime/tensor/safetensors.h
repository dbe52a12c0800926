#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "messages/cluster.pb.h"

namespace tugline {

/// Returns each tensor's offset, sizes and `stored_dtype`, by key. It reads only the header. Throws
/// a CONFIG error that names the file, also if the file is shorter than its header says.
std::map<std::string, pb::StoredTensor> list_safetensors(const std::filesystem::path& path);

}  // namespace tugline
