// What read_bundle accepts is safe to read in full, and survives writing and reading again.
// An input is the length of a BundleHeader in two bytes, that header, and the payload.

#include <algorithm>
#include <cstring>
#include <new>

#include "runtime/base/error.h"
#include "tests/fuzz/bundles.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/target.h"

namespace tugline::fuzz::tensors {
namespace {

struct Input {
  std::string header;
  std::string payload;
};

Input split(std::string_view bytes) {
  uint16_t length = 0;
  if (bytes.size() < sizeof length) return {};
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes.remove_prefix(sizeof length);
  const std::string header(bytes.substr(0, length));
  return {header, std::string(bytes.substr(header.size()))};
}

std::string join(const Input& input) {
  const auto length = static_cast<uint16_t>(input.header.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + input.header +
         input.payload;
}

Input encode(const TensorBundle& bundle) {
  const BundleWriter writer(bundle);
  Input input{writer.header().SerializeAsString(), std::string(writer.payload_size(), '\0')};
  writer.write_payload(reinterpret_cast<std::byte*>(input.payload.data()));
  return input;
}

BundlePtr decode(const Input& input) {
  pb::BundleHeader header;
  if (!header.ParseFromString(input.header)) throw Error(pb::Failure::NODE, "not a header");
  // Of the exact size, so that ASan sees one byte too many.
  constexpr std::align_val_t kAlignment{kPayloadAlignment};
  const size_t size = input.payload.size();
  const std::shared_ptr<void> memory(::operator new(size, kAlignment),
                                     [](void* held) { ::operator delete(held, kAlignment); });
  std::memcpy(memory.get(), input.payload.data(), size);
  return read_bundle(header, {static_cast<std::byte*>(memory.get()), size}, memory);
}

std::vector<std::string> seeds() {
  std::vector<std::string> all;
  for (const TensorBundle& bundle : sample_bundles()) all.push_back(join(encode(bundle)));
  return all;
}

bool run(std::string_view input) {
  const google::protobuf::LogSilencer quiet;
  BundlePtr bundle;
  try {
    bundle = decode(split(input));
  } catch (const Error&) {
    return false;
  }
  const std::string contents = contents_of(*bundle);
  for (const bool whole_storages : {false, true}) {
    bundle->whole_storages = whole_storages;
    TUGLINE_CHECK(contents_of(*decode(encode(*bundle))) == contents,
                  "a bundle changed in a round trip");
  }
  return true;
}

void mutate(std::string& bytes, Random& random) {
  Input input = split(bytes);
  mutate_message(input.header, pb::BundleHeader(), random);
  bytes = join(input);
}

const Registration registration({"tensors", 40'000, seeds, run, mutate});

}  // namespace
}  // namespace tugline::fuzz::tensors
