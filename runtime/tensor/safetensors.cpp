#include "runtime/tensor/safetensors.h"

#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <boost/endian/arithmetic.hpp>
#include <fstream>

#include "runtime/base/error.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

// The format's own limit.
constexpr uint64_t kMaxSafetensorsHeader = 100'000'000;

const std::map<std::string, std::string>& safetensors_dtypes() {
  static const std::map<std::string, std::string> dtypes{
      {"BOOL", "bool"},          {"U8", "uint8"},      {"I8", "int8"},
      {"U16", "uint16"},         {"I16", "int16"},     {"U32", "uint32"},
      {"I32", "int32"},          {"U64", "uint64"},    {"I64", "int64"},
      {"F16", "float16"},        {"BF16", "bfloat16"}, {"F32", "float32"},
      {"F64", "float64"},        {"C64", "complex64"}, {"F8_E4M3", "float8_e4m3fn"},
      {"F8_E5M2", "float8_e5m2"}};
  return dtypes;
}

void require_valid(bool holds) {
  if (!holds) throw Error(pb::Failure::CONFIG, "it is cut short, or is not a safetensors file");
}

std::vector<int64_t> counts_in(const google::protobuf::Struct& entry, const char* key) {
  require_valid(entry.fields().contains(key));
  std::vector<int64_t> counts;
  for (const auto& item : entry.fields().at(key).list_value().values()) {
    require_valid(item.has_number_value() && item.number_value() >= 0 &&
                  item.number_value() < 0x1p53);
    counts.push_back(static_cast<int64_t>(item.number_value()));
  }
  return counts;
}

pb::StoredTensor place_of(const google::protobuf::Struct& entry, uint64_t data_begin,
                          uint64_t file_bytes) {
  const std::vector<int64_t> sizes = counts_in(entry, "shape");
  const std::vector<int64_t> offsets = counts_in(entry, "data_offsets");
  require_valid(entry.fields().contains("dtype") && offsets.size() == 2);
  const auto dtype = safetensors_dtypes().find(entry.fields().at("dtype").string_value());
  require_valid(dtype != safetensors_dtypes().end());
  auto bytes = static_cast<double>(c10::elementSize(parse_dtype(dtype->second)));
  for (const int64_t size : sizes) bytes *= static_cast<double>(size);
  require_valid(bytes == static_cast<double>(offsets[1] - offsets[0]) &&
                data_begin + offsets[1] <= file_bytes);
  pb::StoredTensor stored;
  stored.set_offset(data_begin + offsets[0]);
  stored.set_stored_dtype(dtype->second);
  stored.mutable_sizes()->Assign(sizes.begin(), sizes.end());
  return stored;
}

}  // namespace

std::map<std::string, pb::StoredTensor> list_safetensors(const std::filesystem::path& path) {
  try {
    std::error_code problem;
    const uint64_t file_bytes = file_size(path, problem);
    if (problem) throw std::system_error(problem);
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::system_error(errno, std::generic_category());
    boost::endian::little_uint64_t header_bytes = 0;
    file.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes);
    require_valid(file && header_bytes <= file_bytes);
    if (header_bytes > kMaxSafetensorsHeader) {
      throw Error(pb::Failure::CONFIG, "its header is over the limit of ",
                  kMaxSafetensorsHeader / 1'000'000, " MB");
    }
    std::string text(header_bytes, '\0');
    file.read(text.data(), std::ssize(text));
    google::protobuf::Struct header;
    require_valid(file && google::protobuf::util::JsonStringToMessage(text, &header).ok());

    std::map<std::string, pb::StoredTensor> tensors;
    for (const auto& [key, entry] : header.fields()) {
      if (key == "__metadata__") continue;
      pb::StoredTensor& stored = tensors[key] =
          place_of(entry.struct_value(), sizeof header_bytes + header_bytes, file_bytes);
      stored.set_name(key);
      stored.set_path(path);
    }
    return tensors;
  } catch (const std::exception& error) {
    throw Error(pb::Failure::CONFIG, "cannot read ", path.string(), ": ", brief_message(error));
  }
}

}  // namespace tugline
