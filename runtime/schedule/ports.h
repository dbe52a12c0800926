#pragma once

#include <algorithm>
#include <deque>
#include <limits>

#include "runtime/base/error.h"
#include "runtime/schedule/firing.h"

/// The base class of the firing rules.
namespace tugline {

/// One end of an edge.
struct Port {
  int64_t peer;
  int credits;
  pb::Edge::Depend depend;
  /// For an edge into a Sink, how many messages a run sends.
  int expected;
  /// At the source, the credits in use. A Source and a Sink count all their messages here.
  int used = 0;
  /// At the target, the scopes of the messages that wait, oldest first.
  std::deque<int> messages = {};

  bool has_credit() const { return used < credits; }
};

class RuleWithPorts : public FiringRule {
 public:
  RuleWithPorts(const pb::Task& task, const pb::TaskGraph& graph)
      : task_(task), micro_steps_(graph.micro_steps()) {
    for (const pb::Edge& edge : graph.edges()) {
      const int credits = edge.credits() < 0 ? std::numeric_limits<int>::max() : edge.credits();
      auto port = [&](int64_t peer) { return Port{peer, credits, edge.depend(), edge.messages()}; };
      if (edge.target() == task.id()) inputs_.push_back(port(edge.source()));
      if (edge.source() == task.id()) outputs_.push_back(port(edge.target()));
    }
  }

  void reset() override {
    for (Port& port : inputs_) port = {port.peer, port.credits, port.depend, port.expected};
    for (Port& port : outputs_) port.used = 0;
  }

 protected:
  Port& port_of(int64_t sender, pb::Signal signal) {
    auto& ports = signal == pb::DATA_IS_USELESS ? outputs_ : inputs_;
    const auto port = std::ranges::find(ports, sender, &Port::peer);
    TUGLINE_CHECK(port != ports.end(), "task '", task_.name(), "' got ", pb::Signal_Name(signal),
                  " from task ", sender, ", with which it shares no such edge");
    return *port;
  }

  /// Queues a message, or takes a credit back.
  Port& count(int64_t sender, pb::Signal signal, int scope) {
    Port& port = port_of(sender, signal);
    TUGLINE_CHECK(scope >= 0 && scope < micro_steps_, "task '", task_.name(), "' got scope ",
                  scope);
    signal == pb::DATA_IS_USELESS ? static_cast<void>(--port.used) : port.messages.push_back(scope);
    TUGLINE_CHECK(port.used >= 0 && std::ssize(port.messages) <= port.credits, "task '",
                  task_.name(), "' got more from task ", sender, " than its ", port.credits,
                  " credits allow");
    return port;
  }

  /// Returns the oldest message's scope, if it is the same on every input but a loop's back edge.
  std::optional<int> common_scope() const {
    std::optional<int> scope;
    for (const Port& port : inputs_) {
      if (port.depend == pb::Edge::LOOP) continue;
      if (port.messages.empty() || (scope && *scope != port.messages.front())) return std::nullopt;
      scope = port.messages.front();
    }
    return scope;
  }

  std::vector<Wait> missing_messages() const {
    std::vector<Wait> waits;
    for (const Port& port : inputs_) {
      if (port.depend != pb::Edge::LOOP && port.messages.empty())
        waits.push_back({port.peer, false});
    }
    return waits;
  }

  bool holds_messages() const {
    return std::ranges::any_of(inputs_, [](const Port& port) { return !port.messages.empty(); });
  }

  static void send(Port& port, int scope, Effects& effects, pb::Signal signal = pb::DATA_IS_READY) {
    ++port.used;
    effects.signals.push_back({port.peer, signal, scope});
  }

  static void consume(Port& port, Effects& effects) {
    effects.signals.push_back({port.peer, pb::DATA_IS_USELESS, port.messages.front()});
    port.messages.pop_front();
  }

  pb::Task task_;
  int micro_steps_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
};

std::unique_ptr<FiringRule> make_cond_rule(const pb::Task& task, const pb::TaskGraph& graph);
/// Returns the task's rule in a persistent graph, or null if that is the ordinary Compute rule.
std::unique_ptr<FiringRule> make_persistent_rule(const pb::Task& task, const pb::TaskGraph& graph);

}  // namespace tugline
