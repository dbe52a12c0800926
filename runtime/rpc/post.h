#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <memory>
#include <string>

#include "messages/post.pb.h"
#include "runtime/base/error.h"
#include "runtime/tensor/bundle_fwd.h"

/// Requests and answers between the residents of a job's ranks, outside its rounds.
namespace tugline {

/// Within a process the tensors are shared, so neither side may change them once they are sent.
struct Letter {
  template <class Message>
  static Letter of(const Message& message, BundlePtr bundle = nullptr, bool recurs = false) {
    return {message.SerializeAsString(), std::move(bundle), recurs};
  }

  template <class Message>
  Message as() const {
    Message message;
    TUGLINE_CHECK(message.ParseFromString(body), "a letter does not parse");
    return message;
  }

  std::string body = {};
  BundlePtr bundle = nullptr;
  /// As in `pb::Letter`.
  bool recurs = false;
};

struct CollectiveTransport;
class Resident;
using ResidentMaker = std::function<std::unique_ptr<Resident>()>;

/// Any thread but a compute thread may use it. The letters of one thread to one resident keep their
/// order.
class Post {
 public:
  Post() = default;
  Post(const Post&) = delete;
  Post& operator=(const Post&) = delete;
  virtual ~Post() = default;

  /// The future throws what the resident has thrown, or the job's failure. It never hangs.
  virtual std::future<Letter> ask(const pb::Addressee& to, Letter request) = 0;

  /// Says how to make this rank's residents of a kind that needs more than the post.
  virtual void employ(pb::Addressee::Kind kind, ResidentMaker make) = 0;

  /// Set once the job is over. Long work looks at it.
  virtual const std::atomic<bool>& stopping() const = 0;
  /// For the rank's click-through worker, which alone may ask.
  virtual CollectiveTransport take_transport() = 0;
};

/// What an actor with a thread of its own does with each letter. It lives until its job ends.
class Resident {
 public:
  Resident() = default;
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  virtual ~Resident() = default;

  /// What it throws goes to the sender.
  virtual Letter serve(const Letter& request) = 0;
  /// From another thread, when the job is over: end any wait that is not for the post.
  virtual void interrupt() {}
};

// One for each kind of addressee. `post` outlives them.
std::unique_ptr<Resident> make_table_shard(Post& post);
std::unique_ptr<Resident> make_device_worker(Post& post);
std::unique_ptr<Resident> make_dense_table();
std::unique_ptr<Resident> make_notice_board();

}  // namespace tugline
