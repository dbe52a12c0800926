#include "runtime/transport/wire.h"

#include <boost/endian/buffers.hpp>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

static_assert(std::endian::native == std::endian::little, "payloads are little-endian");

constexpr uint8_t kWireVersion = 1;
enum class FrameKind : uint8_t { kEnvelope = 1, kChunk = 2 };

struct FrameHeader {
  uint8_t version;
  FrameKind kind;
  std::array<uint8_t, 2> zero;
  boost::endian::little_uint32_buf_t length;
};
static_assert(sizeof(FrameHeader) == kFrameHeaderBytes);

// One read takes a small message whole. No more of a payload than this is ever copied.
constexpr size_t kReadAheadBytes = 4096;
// Well below IOV_MAX.
constexpr size_t kMaxPiecesInAChunk = 256;

void append_header(std::string& frames, FrameKind kind, size_t length) {
  FrameHeader header{kWireVersion, kind, {}, {}};
  header.length = static_cast<uint32_t>(length);
  frames.append(reinterpret_cast<const char*>(&header), sizeof header);
}

template <class... Parts>
[[noreturn]] void refuse_frame(const Parts&... what) {
  throw Error(pb::Failure::NODE, what...);
}

}  // namespace

Outgoing::Outgoing(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off)
    : is_credit(bundle == nullptr && envelope.task().signal() == pb::DATA_IS_USELESS) {
  if (bundle != nullptr) {
    const auto writer = std::make_shared<BundleWriter>(*bundle);
    payload_size = writer->payload_size();
    pb::Attachment& attachment = *envelope.mutable_attachment();
    attachment.set_size(payload_size);
    attachment.set_one_off(one_off);
    *attachment.mutable_header() = writer->header();
    if (bundle->may_change && payload_size > 0) {
      const auto copy = std::make_shared<std::vector<std::byte>>(payload_size);
      writer->write_payload(copy->data());
      pieces.emplace_back(*copy);
      memory = copy;
    } else {
      pieces = writer->pieces();
      std::ranges::reverse(pieces);
      memory = writer;
    }
  }
  const size_t length = envelope.ByteSizeLong();
  if (length > kMaxEnvelopeBytes) {
    throw Error(pb::Failure::CONFIG, "a message has a header of ", length, " bytes, and at most ",
                kMaxEnvelopeBytes, " can be sent");
  }
  append_header(envelope_frame, FrameKind::kEnvelope, length);
  envelope.AppendToString(&envelope_frame);
}

void WireWriter::push(Outgoing message) {
  if (message.is_credit) {
    credits_ += message.envelope_frame;
  } else {
    queue_.push_back(std::move(message));
  }
}

std::span<iovec> WireWriter::next() {
  if (written_ == batch_.size()) begin_batch();
  return std::span(batch_).subspan(written_);
}

void WireWriter::begin_batch() {
  batch_.clear();
  written_ = 0;
  if (is_idle()) return;
  frames_.assign(credits_);
  credits_.clear();
  batch_.emplace_back();
  if (!queue_.empty()) {
    Outgoing& message = queue_.front();
    frames_ += std::exchange(message.envelope_frame, {});
    size_t length = 0;
    while (!message.pieces.empty() && length < kMaxChunkBytes &&
           batch_.size() <= kMaxPiecesInAChunk) {
      std::span<const std::byte>& piece = message.pieces.back();
      const size_t taken = std::min(piece.size(), kMaxChunkBytes - length);
      batch_.push_back({const_cast<std::byte*>(piece.data()), taken});
      length += taken;
      piece = piece.subspan(taken);
      if (piece.empty()) message.pieces.pop_back();
    }
    if (length > 0) append_header(frames_, FrameKind::kChunk, length);
    batch_ends_message_ = message.pieces.empty();
  }
  batch_.front() = {frames_.data(), frames_.size()};
}

void WireWriter::advance(size_t bytes) {
  while (bytes > 0) {
    iovec& part = batch_.at(written_);
    const size_t taken = std::min(bytes, part.iov_len);
    part = {static_cast<std::byte*>(part.iov_base) + taken, part.iov_len - taken};
    bytes -= taken;
    if (part.iov_len == 0) ++written_;
  }
  if (written_ < batch_.size() || !std::exchange(batch_ends_message_, false)) return;
  if (queue_.front().memory) spent_.push_back(std::move(queue_.front().memory));
  queue_.pop_front();
}

std::span<std::byte> WireReader::rest_of_chunk() {
  return {open_->payload.get() + open_->filled, chunk_left_};
}

std::span<std::byte> WireReader::space() {
  if (chunk_left_ > 0) return rest_of_chunk();
  // Between chunks, anything past the header would be payload. A long envelope doubles as it comes.
  const bool is_between_chunks = open_ && staged_ < kFrameHeaderBytes;
  const size_t wanted =
      is_between_chunks ? kFrameHeaderBytes - staged_ : std::max(kReadAheadBytes, staged_);
  if (staging_.size() < staged_ + wanted) staging_.resize(staged_ + wanted);
  return std::span(staging_).subspan(staged_, wanted);
}

void WireReader::commit(size_t bytes, std::deque<Arrival>& arrivals) {
  if (chunk_left_ > 0) return fill(bytes, arrivals);
  std::span<const std::byte> unread(staging_.data(), staged_ + bytes);
  while (take_frame(unread, arrivals)) {
    const size_t taken = std::min(chunk_left_, unread.size());
    if (taken == 0) continue;
    std::memcpy(rest_of_chunk().data(), unread.data(), taken);
    unread = unread.subspan(taken);
    fill(taken, arrivals);
  }
  staged_ = unread.size();
  std::memmove(staging_.data(), unread.data(), staged_);
}

bool WireReader::take_frame(std::span<const std::byte>& bytes, std::deque<Arrival>& arrivals) {
  FrameHeader header{};
  if (bytes.size() < sizeof header) return false;
  std::memcpy(&header, bytes.data(), sizeof header);
  const size_t length = header.length.value();
  if (header.version != kWireVersion) {
    refuse_frame("a frame of version ", int{header.version}, ", not ", int{kWireVersion});
  }
  if (header.zero != decltype(header.zero){}) refuse_frame("a frame whose reserved bytes are set");
  if (header.kind == FrameKind::kChunk) {
    const size_t missing = open_ ? open_->envelope.attachment().size() - open_->filled : 0;
    if (length == 0 || length > std::min(missing, kMaxChunkBytes)) {
      refuse_frame("a chunk of ", length, " bytes, where ", missing, " were missing");
    }
    chunk_left_ = length;
    bytes = bytes.subspan(sizeof header);
    return true;
  }
  if (header.kind != FrameKind::kEnvelope) refuse_frame("a frame of an unknown kind");
  if (length > kMaxEnvelopeBytes) refuse_frame("an oversized header, of ", length, " bytes");
  if (bytes.size() < sizeof header + length) return false;
  pb::Envelope envelope;
  if (!envelope.ParseFromArray(bytes.data() + sizeof header, static_cast<int>(length))) {
    refuse_frame("a header that does not parse");
  }
  bytes = bytes.subspan(sizeof header + length);
  open(std::move(envelope), arrivals);
  return true;
}

void WireReader::open(pb::Envelope envelope, std::deque<Arrival>& arrivals) {
  if (!envelope.has_attachment()) return arrivals.push_back({std::move(envelope), nullptr});
  const size_t size = envelope.attachment().size();
  if (open_) refuse_frame("tensors before the last ones were whole");
  if (size > max_payload_) refuse_frame("an oversized payload, of ", size, " bytes");
  std::shared_ptr<std::byte> payload = pool_.take(size, envelope.attachment().one_off());
  open_.emplace(OpenBundle{std::move(envelope), std::move(payload)});
  fill(0, arrivals);
}

void WireReader::fill(size_t bytes, std::deque<Arrival>& arrivals) {
  chunk_left_ -= bytes;
  open_->filled += bytes;
  const pb::Attachment& attachment = open_->envelope.attachment();
  if (open_->filled < attachment.size()) return;
  BundlePtr bundle =
      read_bundle(attachment.header(), {open_->payload.get(), open_->filled}, open_->payload);
  arrivals.push_back({std::move(open_->envelope), std::move(bundle)});
  open_.reset();
}

}  // namespace tugline
