#pragma once

#include <memory>
#include <vector>

#include "messages/envelope.pb.h"
#include "runtime/base/error.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// Carries envelopes and tensors to and from one other rank. They keep their order, except that a
/// credit may overtake. One thread uses a link, and it never blocks. Received tensors may outlive
/// the link, and any thread may free them.
class Link {
 public:
  /// Thrown when the peer is lost. The message says how.
  class Lost : public Error {
   public:
    using Error::Error;
  };

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// `bundle` may be null. Unless `may_change` is set, its tensors must not change until the peer
  /// has them. `one_off` marks a single transfer, such as weights, whose buffer is not cached.
  virtual void send(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off) = 0;

  /// Takes the next envelope, if a whole one has arrived. Throws `Lost` once, after the last one.
  virtual bool receive(pb::Envelope& envelope, BundlePtr& bundle) = 0;

  /// Whether `receive` has something to do.
  virtual bool needs_service() const = 0;
  /// Whether the link may need service without ringing the doorbell.
  virtual bool must_be_polled() const { return false; }

  /// The state of the thread that uses the link. The link's own thread does only the I/O that the
  /// caller leaves: waking it costs more than a small message, and a waiting caller has a free
  /// core.
  enum class CallerState {
    kAsleep,
    /// The caller calls `poll_io` before it asks `needs_service`.
    kBusy,
    /// The caller calls `poll_io` continuously.
    kPolling,
  };
  virtual void set_caller_state(CallerState /*state*/) {}
  /// Does non-blocking I/O on the caller's thread. Returns whether any bytes moved.
  virtual bool poll_io() { return false; }
};

/// Indexed by peer rank; a rank's own entry is null.
using Links = std::vector<std::unique_ptr<Link>>;

}  // namespace tugline
