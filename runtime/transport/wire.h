#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "messages/envelope.pb.h"
#include "runtime/tensor/bundle_fwd.h"
#include "runtime/transport/payload_pool.h"

/// Encodes and decodes envelopes and tensors as frames, with no I/O. docs/wire.md has the format.
namespace tugline {

inline constexpr size_t kFrameHeaderBytes = 8;
inline constexpr size_t kMaxEnvelopeBytes = size_t{64} << 20;
inline constexpr size_t kMaxChunkBytes = size_t{256} << 10;
inline constexpr size_t kMaxPayloadBytes = size_t{1} << 40;

/// One envelope on its way out. It points into its tensors' memory, and keeps that alive.
struct Outgoing {
  /// Fills in the envelope's attachment. Tensors that may change are copied.
  Outgoing(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off);

  std::string envelope_frame;
  /// The unsent ranges of the payload, in reverse order.
  std::vector<std::span<const std::byte>> pieces;
  std::shared_ptr<void> memory;
  size_t payload_size = 0;
  bool is_credit;
};

class WireWriter {
 public:
  void push(Outgoing message);
  bool is_idle() const { return written_ == batch_.size() && queue_.empty() && credits_.empty(); }

  /// What to write next: the waiting credits, and at most one chunk. Empty if it is idle.
  std::span<iovec> next();
  /// Whether a further chunk of the same message will follow that.
  bool is_mid_message() const { return !queue_.empty() && !batch_ends_message_; }
  void advance(size_t bytes);

  /// Returns the memory of the messages that have been sent, so that its own thread can free it.
  std::vector<std::shared_ptr<void>> take_spent() { return std::exchange(spent_, {}); }

 private:
  void begin_batch();

  std::deque<Outgoing> queue_;
  std::string credits_;
  /// The bytes of the current batch that are not payload.
  std::string frames_;
  std::vector<iovec> batch_;
  size_t written_ = 0;
  bool batch_ends_message_ = false;
  std::vector<std::shared_ptr<void>> spent_;
};

struct Arrival {
  pb::Envelope envelope;
  BundlePtr bundle;
};

class WireReader {
 public:
  explicit WireReader(size_t max_payload = kMaxPayloadBytes) : max_payload_(max_payload) {}

  /// Where the next bytes go; never empty. Within a chunk, it is the tensors' own memory.
  std::span<std::byte> space();
  /// Appends the messages that `bytes` new bytes complete. If it throws, the stream is unusable.
  void commit(size_t bytes, std::deque<Arrival>& arrivals);

 private:
  struct OpenBundle {
    pb::Envelope envelope;
    std::shared_ptr<std::byte> payload;
    size_t filled = 0;
  };

  /// Takes a header, and an envelope with it, from the front. False if more must come first.
  bool take_frame(std::span<const std::byte>& bytes, std::deque<Arrival>& arrivals);
  void open(pb::Envelope envelope, std::deque<Arrival>& arrivals);
  std::span<std::byte> rest_of_chunk();
  void fill(size_t bytes, std::deque<Arrival>& arrivals);

  size_t max_payload_;
  PayloadPool pool_;
  std::vector<std::byte> staging_;
  size_t staged_ = 0;
  std::optional<OpenBundle> open_;
  size_t chunk_left_ = 0;
};

}  // namespace tugline
