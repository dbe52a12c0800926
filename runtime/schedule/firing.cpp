#include "runtime/schedule/firing.h"

#include "runtime/schedule/ports.h"

namespace tugline {
namespace {

/// Sends a message for each micro-step down each edge, the next when the last has been consumed.
class Source final : public RuleWithPorts {
 public:
  using RuleWithPorts::RuleWithPorts;

  void on(int64_t sender, pb::Signal signal, int /*scope*/, Effects& effects) override {
    if (signal != pb::START) return offer(port_of(sender, signal), effects);
    for (Port& port : outputs_) offer(port, effects);
  }

  std::vector<Wait> waits() const override {
    std::vector<Wait> waits;
    for (const Port& port : outputs_) {
      if (port.used < micro_steps_) waits.push_back({port.peer, true});
    }
    return waits;
  }

  bool is_settled() const override { return waits().empty(); }

 private:
  void offer(Port& port, Effects& effects) {
    if (port.used < micro_steps_) send(port, port.used, effects);
  }
};

/// Consumes each message at once, and has finished when every edge has brought all of its own.
class Sink final : public RuleWithPorts {
 public:
  using RuleWithPorts::RuleWithPorts;

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    Port& port = count(sender, signal, scope);
    consume(port, effects);
    ++port.used;
    effects.finished =
        std::ranges::all_of(inputs_, [](const Port& each) { return each.used == each.expected; });
  }

  std::vector<Wait> waits() const override { return {}; }
  bool is_settled() const override { return true; }
};

/// Also the Amplifier, which is a Compute whose intervals may be above 1.
class Compute : public RuleWithPorts {
 public:
  using RuleWithPorts::RuleWithPorts;

  void reset() override {
    RuleWithPorts::reset();
    firings_ = 0;
  }

  void on(int64_t sender, pb::Signal signal, int scope, Effects& /*effects*/) override {
    count(sender, signal, scope);
  }

  std::optional<Firing> ready() const override {
    const auto scope = common_scope();
    if (!scope || !std::ranges::all_of(outputs_, &Port::has_credit)) return std::nullopt;
    return Firing{*scope, phase(task_.run_per_steps()) == task_.run_at_offset()};
  }

  void fired(bool /*condition*/, Effects& effects) override {
    const int scope = *common_scope();
    ++firings_;
    if (phase(task_.send_down_per_steps()) == 0) {
      for (Port& port : outputs_) send(port, scope, effects);
    }
    if (phase(task_.reply_up_per_steps()) == 0) {
      for (Port& port : inputs_) consume(port, effects);
    }
    effects.done_scopes.push_back(scope);
  }

  std::vector<Wait> waits() const override {
    std::vector<Wait> waits = missing_messages();
    if (!waits.empty()) return waits;
    for (const Port& port : outputs_) {
      if (!port.has_credit()) waits.push_back({port.peer, true});
    }
    return waits;
  }

  bool is_settled() const override {
    return !holds_messages() && phase(task_.send_down_per_steps()) == 0;
  }

 private:
  int64_t phase(int interval) const { return interval > 1 ? firings_ % interval : 0; }

  int64_t firings_ = 0;
};

/// Fires as often as its one edge has credits, and only then sends the messages. It gets the
/// credits back all together.
class Start final : public Compute {
 public:
  using Compute::Compute;

  void reset() override {
    Compute::reset();
    wave_.clear();
    replies_ = 0;
  }

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    if (signal != pb::DATA_IS_USELESS) return Compute::on(sender, signal, scope, effects);
    Port& port = port_of(sender, signal);
    TUGLINE_CHECK(replies_ < port.used, "task '", task_.name(),
                  "' got a credit that it never used");
    if (++replies_ == port.credits) port.used = replies_ = 0;
  }

  void fired(bool /*condition*/, Effects& effects) override {
    wave_.push_back(*common_scope());
    if (std::ssize(wave_) == outputs_.front().credits) {
      for (const int scope : std::exchange(wave_, {})) {
        send(outputs_.front(), scope, effects);
        effects.done_scopes.push_back(scope);
      }
    }
    for (Port& port : inputs_) consume(port, effects);
  }

  bool is_settled() const override { return !holds_messages() && wave_.empty(); }

 private:
  std::vector<int> wave_;
  int replies_ = 0;
};

}  // namespace

PriorityKey PriorityKey::of(const pb::Task& task, int listed, int scope) {
  return {-int64_t{task.priority()}, scope / std::max(task.group_size(), 1), listed};
}

std::unique_ptr<FiringRule> FiringRule::make(const pb::Task& task, const pb::TaskGraph& graph) {
  if (graph.is_persistent()) {
    std::unique_ptr<FiringRule> rule = make_persistent_rule(task, graph);
    return rule ? std::move(rule) : std::make_unique<Compute>(task, graph);
  }
  if (task.type() == pb::Task::SOURCE) return std::make_unique<Source>(task, graph);
  if (task.type() == pb::Task::SINK) return std::make_unique<Sink>(task, graph);
  if (task.type() == pb::Task::START) return std::make_unique<Start>(task, graph);
  if (task.type() == pb::Task::COND) return make_cond_rule(task, graph);
  return std::make_unique<Compute>(task, graph);
}

}  // namespace tugline
