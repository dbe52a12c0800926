#pragma once

#include <memory>
#include <vector>

#include "messages/envelope.pb.h"
#include "runtime/base/error.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// Envelopes and tensors to and from one other rank. They keep their order, but a credit may
/// overtake. One thread uses a link, and it never blocks. Received tensors may outlive it, and be
/// freed by any thread.
class Link {
 public:
  /// Its message says what has become of the peer.
  class Lost : public Error {
   public:
    using Error::Error;
  };

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// `bundle` may be null. Unless it says that they may change, its tensors must stay as they are
  /// until the peer has them. `one_off` marks a transfer that will not recur, such as weights: its
  /// memory is not kept for the next.
  virtual void send(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off) = 0;

  /// Takes the next envelope, if a whole one has come. Throws `Lost`, once, after the last.
  virtual bool receive(pb::Envelope& envelope, BundlePtr& bundle) = 0;

  /// Whether `receive` has something to do.
  virtual bool needs_service() const = 0;
  /// Whether it may come to need service without a ring of the doorbell.
  virtual bool must_be_polled() const { return false; }

  /// A thread of the link's own does only what its user does not: waking it costs more than a small
  /// message does, and a user who waits has a core to spare.
  enum class User {
    kAsleep,
    /// It calls `look` before it asks `needs_service`.
    kBusy,
    /// It calls `look` all the time.
    kWatching,
  };
  virtual void set_user(User /*user*/) {}
  /// Returns whether any bytes have moved.
  virtual bool look() { return false; }
};

/// By peer rank; a rank's own entry is null.
using Links = std::vector<std::unique_ptr<Link>>;

}  // namespace tugline
