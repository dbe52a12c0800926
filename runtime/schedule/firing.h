#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "messages/task.pb.h"

namespace tugline {

/// A message to another task: either data is ready, or a credit is returned.
struct TaskSignal {
  int64_t target;
  pb::Signal signal;
  int scope;

  bool is_data() const { return signal != pb::DATA_IS_USELESS; }
};

/// What a rule asks its caller to do.
struct Effects {
  std::vector<TaskSignal> signals;
  /// The scopes whose tensors the task no longer needs once those messages are sent.
  std::vector<int> done_scopes;
  /// Only a Sink sets this, when it has seen its last message.
  bool finished = false;

  void clear() {
    signals.clear();
    done_scopes.clear();
    finished = false;
  }
};

struct Firing {
  int scope;
  /// An Amplifier forwards most messages without running its ops.
  bool runs_ops = true;
};

/// What a blocked task waits for: `peer` must send it a message, or return a credit.
struct Wait {
  int64_t peer;
  bool for_credit;
};

/// Among a rank's tasks that can fire, the one with the smallest key runs first.
struct PriorityKey {
  int64_t urgency;
  int group;
  int listed;

  /// `listed` is the task's index in its graph.
  static PriorityKey of(const pb::Task& task, int listed, int scope);
  auto operator<=>(const PriorityKey&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// Decides when one task may fire, and what it sends afterwards. It counts messages and credits,
/// and knows nothing of threads, tensors or time. A message that breaks the protocol throws.
///
/// Every rule consumes an edge's messages in the order they were sent. How often each task fires
/// therefore never depends on timing, and one simulation predicts every run.
class FiringRule {
 public:
  /// `graph` holds at least the task's own edges.
  static std::unique_ptr<FiringRule> make(const pb::Task& task, const pb::TaskGraph& graph);
  virtual ~FiringRule() = default;

  /// Forgets all messages and takes back all credits, for a new attempt.
  virtual void reset() = 0;

  virtual void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) = 0;

  /// Returns the firing that the task's messages and credits allow now, if any.
  virtual std::optional<Firing> ready() const { return std::nullopt; }

  /// Call after carrying out `ready()`. Only a Cond looks at `condition`.
  virtual void fired(bool /*condition*/, Effects& /*effects*/) {}

  /// Returns the missing messages or, if there are none, the missing credits.
  virtual std::vector<Wait> waits() const = 0;

  /// Whether the task has forwarded everything that it received.
  virtual bool is_settled() const = 0;
};

}  // namespace tugline
