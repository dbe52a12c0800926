#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "messages/cluster.pb.h"

namespace tugline {

/// Where each tensor of the file lies, with its sizes and `stored_dtype`, by key. It reads only the
/// header. Throws a CONFIG error that names the file, also if that is shorter than its header says.
std::map<std::string, pb::StoredTensor> list_safetensors(const std::filesystem::path& path);

}  // namespace tugline
