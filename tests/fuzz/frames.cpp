// What a WireReader delivers, and why it stops, does not depend on how the bytes were cut.
// An input is the stream.

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <cstring>
#include <functional>

#include "runtime/base/error.h"
#include "runtime/transport/wire.h"
#include "tests/fuzz/bundles.h"
#include "tests/fuzz/mutation.h"
#include "tests/fuzz/target.h"

namespace tugline::fuzz::frames {
namespace {

constexpr size_t kMaxPayload = size_t{16} << 10;

struct Reading {
  std::vector<std::string> arrivals;
  std::string refusal;

  bool operator==(const Reading&) const = default;
};

std::string with_sorted_maps(const pb::Envelope& envelope) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream coded(&stream);
    coded.SetSerializationDeterministic(true);
    envelope.SerializeToCodedStream(&coded);
  }
  return bytes;
}

Reading read_in_pieces(std::string_view stream, size_t longest_piece, Random& random) {
  WireReader reader(kMaxPayload);
  std::deque<Arrival> arrivals;
  Reading reading;
  while (!stream.empty() && reading.refusal.empty()) {
    const std::span<std::byte> space = reader.space();
    TUGLINE_CHECK(!space.empty(), "the reader has no space");
    const size_t count = std::min({space.size(), stream.size(), 1 + random() % longest_piece});
    std::memcpy(space.data(), stream.data(), count);
    stream.remove_prefix(count);
    try {
      reader.commit(count, arrivals);
    } catch (const Error& error) {
      reading.refusal = error.what();
    }
  }
  for (const Arrival& arrival : arrivals) {
    reading.arrivals.push_back(with_sorted_maps(arrival.envelope) +
                               (arrival.bundle ? contents_of(*arrival.bundle) : ""));
  }
  return reading;
}

bool run(std::string_view stream) {
  const google::protobuf::LogSilencer quiet;
  Random random(std::hash<std::string_view>()(stream));
  const Reading whole = read_in_pieces(stream, Random::max(), random);
  for (const size_t longest_piece : {kFrameHeaderBytes + 1, stream.size()}) {
    TUGLINE_CHECK(read_in_pieces(stream, longest_piece, random) == whole,
                  "the result changes with pieces of up to ", longest_piece, " bytes");
  }
  return whole.refusal.empty() && !whole.arrivals.empty();
}

std::string encode(const TensorBundle* bundle, pb::Signal signal, bool one_off) {
  pb::Envelope envelope;
  envelope.mutable_task()->set_signal(signal);
  WireWriter writer;
  writer.push(Outgoing(envelope, bundle, one_off));
  std::string stream;
  while (!writer.is_idle()) {
    const iovec part = writer.next().front();
    stream.append(static_cast<const char*>(part.iov_base), part.iov_len);
    writer.advance(part.iov_len);
  }
  return stream;
}

std::vector<std::string> seeds() {
  const std::string credit = encode(nullptr, pb::DATA_IS_USELESS, false);
  std::vector<TensorBundle> bundles = sample_bundles();
  // An envelope, and a payload, that are longer than the reader reads ahead.
  TensorBundle long_name = bundles.back();
  long_name.metas.at(0).set_name(std::string(5000, 'n'));
  bundles.push_back(long_name);
  bundles.push_back({{long_name.tensors.at(0).repeat(40)}});
  std::vector<std::string> all;
  all.reserve(bundles.size());
  for (const TensorBundle& bundle : bundles) {
    all.push_back(encode(&bundle, pb::DATA_IS_READY, all.size() % 2 == 0) + credit);
  }
  return all;
}

/// Changes an envelope, cuts a chunk in two, or repeats or drops a frame.
void mutate(std::string& stream, Random& random) {
  constexpr size_t kLengthAt = kFrameHeaderBytes - sizeof(uint32_t);
  constexpr char kChunk = 2;
  struct RawFrame {
    std::string start;
    std::string body;
  };
  std::vector<RawFrame> all;
  for (size_t at = 0; at + kFrameHeaderBytes <= stream.size();) {
    uint32_t length = 0;
    std::memcpy(&length, &stream[at + kLengthAt], sizeof length);
    all.push_back({stream.substr(at, kLengthAt), stream.substr(at + kFrameHeaderBytes, length)});
    at += kFrameHeaderBytes + length;
  }
  if (all.empty()) return;
  auto anywhere = [&] { return all.begin() + static_cast<ptrdiff_t>(random() % all.size()); };
  const auto frame = anywhere();
  if (random() % 8 == 0) {
    all.erase(frame);
  } else if (random() % 4 == 0) {
    all.insert(anywhere(), RawFrame(*frame));
  } else if (frame->start[1] == kChunk) {
    const size_t cut = random() % (frame->body.size() + 1);
    const RawFrame front{frame->start, frame->body.substr(0, cut)};
    frame->body.erase(0, cut);
    all.insert(frame, front);
  } else {
    mutate_message(frame->body, pb::Envelope(), random);
  }
  stream.clear();
  for (const auto& [start, body] : all) {
    const auto length = static_cast<uint32_t>(body.size());
    stream.append(start).append(reinterpret_cast<const char*>(&length), sizeof length).append(body);
  }
}

const Registration registration({"frames", 8'000, seeds, run, mutate});

}  // namespace
}  // namespace tugline::fuzz::frames
