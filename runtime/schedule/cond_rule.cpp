#include "runtime/schedule/ports.h"

namespace tugline {
namespace {

/// The head of a loop. A firing reads the condition of a scope that has entered or finished an
/// iteration. Scopes leave in arrival order, and only then is the upstream's credit returned.
class Cond final : public RuleWithPorts {
 public:
  using RuleWithPorts::RuleWithPorts;

  void reset() override {
    RuleWithPorts::reset();
    visits_.clear();
    to_read_.clear();
    credits_owed_ = 0;
  }

  void on(int64_t sender, pb::Signal signal, int scope, Effects& effects) override {
    Port& port = count(sender, signal, scope);
    if (signal == pb::DATA_IS_USELESS) {
      if (port.depend == pb::Edge::STOP_LOOP) return_credits(scope, effects);
    } else if (port.depend == pb::Edge::LOOP) {
      consume(port, effects);
      visit_in(scope, Visit::kInBody).place = Visit::kUnread;
      to_read_.push_back(scope);
    } else {
      admit();
    }
    dispatch(effects);
  }

  std::optional<Firing> ready() const override {
    return to_read_.empty() ? std::nullopt : std::optional(Firing{to_read_.front()});
  }

  void fired(bool condition, Effects& effects) override {
    visit_in(to_read_.front(), Visit::kUnread).place =
        condition ? Visit::kContinues : Visit::kLeaves;
    to_read_.pop_front();
    dispatch(effects);
  }

  std::vector<Wait> waits() const override {
    if (visits_.empty() && credits_owed_ == 0) return missing_messages();
    std::vector<Wait> waits;
    for (const Port& port : outputs_) {
      if (port.used > 0) waits.push_back({port.peer, true});
    }
    return waits;
  }

  bool is_settled() const override { return visits_.empty() && !holds_messages(); }

 private:
  struct Visit {
    enum Place { kUnread, kContinues, kInBody, kLeaves };
    int scope;
    Place place = kUnread;
    int64_t iterations_begun = 0;
  };

  Visit& visit_in(int scope, Visit::Place place) {
    const auto visit = std::ranges::find_if(
        visits_, [&](const Visit& each) { return each.scope == scope && each.place == place; });
    TUGLINE_CHECK(visit != visits_.end(), "scope ", scope, " is not in the loop of task '",
                  task_.name(), "'");
    return *visit;
  }

  void admit() {
    while (const auto scope = common_scope()) {
      for (Port& port : inputs_) {
        if (port.depend != pb::Edge::LOOP) port.messages.pop_front();
      }
      visits_.push_back({*scope});
      to_read_.push_back(*scope);
    }
  }

  void return_credits(int scope, Effects& effects) {
    --credits_owed_;
    for (const Port& port : inputs_) {
      if (port.depend == pb::Edge::LOOP) continue;
      effects.signals.push_back({port.peer, pb::DATA_IS_USELESS, scope});
    }
  }

  /// Chooses the scope with the lowest iteration, and then the earliest. No scope may begin an
  /// iteration before every earlier scope that still loops has begun it.
  Visit* next_to_continue() {
    Visit* next = nullptr;
    int64_t fewest_begun = std::numeric_limits<int64_t>::max();
    for (Visit& visit : visits_) {
      if (visit.place == Visit::kLeaves || visit.iterations_begun >= fewest_begun) continue;
      fewest_begun = visit.iterations_begun;
      if (visit.place == Visit::kContinues) next = &visit;
    }
    return next;
  }

  void dispatch(Effects& effects) {
    auto is_exit = [](const Port& port) { return port.depend == pb::Edge::STOP_LOOP; };
    auto lets_in = [&](const Port& port) { return is_exit(port) || port.has_credit(); };
    while (std::ranges::all_of(outputs_, lets_in)) {
      Visit* visit = next_to_continue();
      if (visit == nullptr) break;
      visit->place = Visit::kInBody;
      ++visit->iterations_begun;
      for (Port& port : outputs_) {
        if (!is_exit(port)) send(port, visit->scope, effects, pb::START_LOOP);
      }
    }
    Port& exit = *std::ranges::find_if(outputs_, is_exit);
    while (!visits_.empty() && visits_.front().place == Visit::kLeaves && exit.has_credit()) {
      send(exit, visits_.front().scope, effects);
      effects.done_scopes.push_back(visits_.front().scope);
      visits_.pop_front();
      ++credits_owed_;
    }
  }

  /// In arrival order.
  std::deque<Visit> visits_;
  std::deque<int> to_read_;
  int credits_owed_ = 0;
};

}  // namespace

std::unique_ptr<FiringRule> make_cond_rule(const pb::Task& task, const pb::TaskGraph& graph) {
  return std::make_unique<Cond>(task, graph);
}

}  // namespace tugline
