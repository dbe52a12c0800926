#include "runtime/program/program_file.h"

#include <boost/endian/arithmetic.hpp>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <span>

#include "runtime/base/checksum.h"
#include "runtime/base/error.h"
#include "runtime/base/files.h"
#include "runtime/ir/verifier.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"

namespace tugline {
namespace {

constexpr std::string_view kMagic = "tugline program\n";
constexpr uint32_t kVersion = 1;
// The limit leaves out the weights.
constexpr uint64_t kMaxProgramBytes = uint64_t{256} << 20;

struct Prelude {
  std::array<char, kMagic.size()> magic;
  boost::endian::little_uint32_t version;
  /// It covers the head and the payload.
  boost::endian::little_uint32_t crc;
  boost::endian::little_uint64_t head_bytes;
};

void require(bool holds) {
  if (!holds) throw Error(pb::Failure::CONFIG, "its contents are not a valid program");
}

/// `bytes` may be only the start of the file.
Prelude prelude_of(std::string_view bytes) {
  Prelude prelude{};
  if (!bytes.starts_with(kMagic)) throw Error(pb::Failure::CONFIG, "it is not a program file");
  std::memcpy(&prelude, bytes.data(), std::min(sizeof prelude, bytes.size()));
  if (prelude.version > kVersion) {
    throw Error(pb::Failure::CONFIG, "it has format version ", prelude.version,
                ", and this tugline reads up to ", kVersion, "; upgrade it");
  }
  if (prelude.head_bytes > kMaxProgramBytes) {
    throw Error(pb::Failure::CONFIG, "it is damaged, or its ops are over the limit of ",
                kMaxProgramBytes >> 20, " MiB");
  }
  return prelude;
}

/// Refuses a large file of another kind before all of it is read.
void check_prelude(const std::filesystem::path& path) {
  std::array<char, sizeof(Prelude)> first{};
  if (is_regular_file(path) && std::ifstream(path).read(first.data(), first.size()))
    prelude_of({first.data(), first.size()});
}

Program parse(std::string bytes, const pb::Extensions& extensions) {
  const Prelude prelude = prelude_of(bytes);
  if (bytes.size() < sizeof prelude || prelude.head_bytes > bytes.size() - sizeof prelude ||
      prelude.crc != crc32_of(std::string_view(bytes).substr(sizeof prelude))) {
    throw Error(pb::Failure::CONFIG, "it is cut short or damaged");
  }
  pb::SavedProgram saved;
  require(saved.ParseFromString(bytes.substr(sizeof prelude, prelude.head_bytes)));
  ir::check_stored(saved.program(), ir::Inputs::kImplicit);
  *saved.mutable_program()->mutable_extensions() = extensions;

  const auto payload =
      std::as_writable_bytes(std::span(bytes)).subspan(sizeof prelude + prelude.head_bytes);
  const BundlePtr bundle = read_bundle(saved.state(), payload, nullptr);
  require(std::ssize(bundle->tensors) == saved.state_names_size());
  NamedTensors state;
  for (int i = 0; i < saved.state_names_size(); ++i) {
    require(bundle->tensors[i].defined());
    state[saved.state_names(i)] = copy_with_layout(bundle->tensors[i]);
  }
  return {std::move(*saved.mutable_program()), std::move(state)};
}

std::string serialise(const Program& program) {
  ir::refuse_python(program.description().ops());
  pb::SavedProgram saved;
  *saved.mutable_program() = program.description();
  saved.mutable_program()->clear_extensions();
  TensorBundle bundle;
  for (const auto& [name, tensor] : program.initial_state()) {
    saved.add_state_names(name);
    bundle.tensors.push_back(tensor);
  }
  const BundleWriter writer(bundle);
  *saved.mutable_state() = writer.header();

  std::string bytes = std::string(sizeof(Prelude), '\0') + saved.SerializeAsString();
  Prelude prelude{
      .magic = {}, .version = kVersion, .crc = 0, .head_bytes = bytes.size() - sizeof(Prelude)};
  if (prelude.head_bytes > kMaxProgramBytes)
    throw Error(pb::Failure::CONFIG, "its ops are over the limit of ", kMaxProgramBytes >> 20,
                " MiB");
  bytes.resize(bytes.size() + writer.payload_size());
  writer.write_payload(std::as_writable_bytes(std::span(bytes)).last(writer.payload_size()).data());
  std::ranges::copy(kMagic, prelude.magic.begin());
  prelude.crc = crc32_of(std::string_view(bytes).substr(sizeof prelude));
  std::memcpy(bytes.data(), &prelude, sizeof prelude);
  return bytes;
}

}  // namespace

void save_program(const Program& program, const std::filesystem::path& path) {
  try {
    replace_file(path, serialise(program));
  } catch (const std::exception& error) {
    throw Error(pb::Failure::CONFIG, "cannot save ", path.string(), ": ", brief_message(error));
  }
}

Program load_program(const std::filesystem::path& path, const pb::Extensions& extensions) {
  try {
    check_prelude(path);
    return parse(read_file(path), extensions);
  } catch (const std::exception& error) {
    throw Error(pb::Failure::CONFIG, "cannot load ", path.string(), ": ", brief_message(error));
  }
}

}  // namespace tugline
