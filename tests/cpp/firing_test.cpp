// The firing rules: on worked cases, and on random graphs beside the deadlock check.

#include <numeric>
#include <regex>
#include <set>

#include "runtime/schedule/deadlock.h"
#include "tests/cpp/task_graphs.h"

namespace tugline {
namespace {

using testing::ElementsAre;

constexpr uint64_t kOrders = 20;
constexpr int kRanks = 3;

TEST(Firing, AmplifiersTurnOneMessageIntoThreeAndThreeIntoOne) {
  GraphBuilder builder(1);
  builder.task("b", pb::Task::AMPLIFIER).set_reply_up_per_steps(3);
  builder.task("e", pb::Task::AMPLIFIER).set_send_down_per_steps(3);
  builder.chain({"a", "b", "c", "d", "e", "f"}, 1);
  for (uint64_t seed = 0; seed < kOrders; ++seed) {
    const ShuffledRun run(checked_graph(builder.graph, 1), seed);
    std::vector<size_t> firings;
    for (const char* name : {"a", "b", "c", "d", "e", "f"}) {
      firings.push_back(run.scopes_of(name).size());
    }
    EXPECT_THAT(firings, ElementsAre(1, 3, 3, 3, 3, 1));
    EXPECT_TRUE(run.every_sink_finished_once());
  }
}

TEST(Firing, OneCreditMakesTwoTasksAlternateBetweenGatedOnes) {
  GraphBuilder builder(6);
  builder.task("lr", pb::Task::AMPLIFIER).set_run_per_steps(6);
  builder.task("U", pb::Task::AMPLIFIER).set_run_per_steps(6);
  builder.task("U").set_run_at_offset(5);
  builder.chain({"lr", "F", "B", "U"});
  builder.edge("F", "B", 1);
  for (uint64_t seed = 0; seed < kOrders; ++seed) {
    const ShuffledRun run(checked_graph(builder.graph, 1), seed);
    std::string order;
    for (const auto& each : run.fired) order += each.ran_ops ? cat(each.name, each.scope, " ") : "";
    EXPECT_EQ(order, "lr0 F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 F5 B5 U5 ");
  }
}

pb::TaskGraph loop_in_waves_of_two() {
  GraphBuilder builder(4);
  builder.task("start", pb::Task::START);
  builder.task("cond", pb::Task::COND);
  builder.chain({"start", "cond", "body", "tail"});
  builder.edge("tail", "cond", 2, pb::Edge::LOOP);
  builder.edge("cond", "exit", 2, pb::Edge::STOP_LOOP);
  return checked_graph(builder.graph, 1);
}

TEST(Firing, ALoopAddsTenToEachMicroBatchWaveByWave) {
  for (uint64_t seed = 0; seed < kOrders; ++seed) {
    std::vector<int> x{0, 1, 2, 3};
    std::vector<int> counters(4);
    std::vector<int> results;
    const ShuffledRun run(loop_in_waves_of_two(), seed, [&](const pb::Task& task, int scope) {
      EXPECT_GE(std::ssize(results), scope - scope % 2) << "a wave began before the last had left";
      if (task.name() == "exit") results.push_back(x[scope]);
      if (task.name() == "body") {
        ++x[scope];
        ++counters[scope];
      }
      return counters[scope] < 10;
    });
    EXPECT_THAT(results, ElementsAre(10, 11, 12, 13));
    EXPECT_TRUE(run.drained());
  }
}

TEST(Firing, NoScopeOvertakesAnEarlierOneThatStillLoops) {
  const std::vector<int> trips{5, 3, 0, 2};
  for (uint64_t seed = 0; seed < kOrders; ++seed) {
    std::vector<int> done(4);
    const ShuffledRun run(loop_in_waves_of_two(), seed, [&](const pb::Task& task, int scope) {
      if (task.name() == "body") {
        ++done[scope];
        for (int earlier = 0; earlier < scope; ++earlier) {
          EXPECT_GE(done[earlier], std::min(done[scope], trips[earlier]));
        }
      }
      return done[scope] < trips[scope];
    });
    EXPECT_EQ(done, trips);
    EXPECT_THAT(run.scopes_of("exit"), ElementsAre(0, 1, 2, 3));
  }
}

TEST(Firing, RefusesAMessageWithoutAnEdgeAScopeOrACredit) {
  GraphBuilder builder(2);
  builder.chain({"a", "b", "c"}, 1);
  const auto rule = FiringRule::make(builder.task("b"), builder.graph);
  Effects effects;
  EXPECT_THROW(rule->on(99, pb::DATA_IS_READY, 0, effects), Error);
  EXPECT_THROW(rule->on(builder.task("a").id(), pb::DATA_IS_READY, 2, effects), Error);
  rule->on(builder.task("a").id(), pb::DATA_IS_READY, 0, effects);
  EXPECT_EQ(rule->ready().value().scope, 0);
  EXPECT_THROW(rule->on(builder.task("a").id(), pb::DATA_IS_READY, 1, effects), Error);
  EXPECT_THROW(rule->on(builder.task("c").id(), pb::DATA_IS_USELESS, 0, effects), Error);
  rule->reset();
  EXPECT_FALSE(rule->ready());
}

/// A well-formed graph of all six types, and what its tasks should do by arithmetic alone. Its
/// buffers are small, and now and then it joins tasks whose messages do not match, so it may stall.
class RandomGraph {
 public:
  using Scopes = std::vector<int>;

  explicit RandomGraph(uint64_t seed) : chance_(seed), builder(1 + below(12)) {
    every_scope_.resize(builder.graph.micro_steps());
    std::iota(every_scope_.begin(), every_scope_.end(), 0);
    for (int tasks = 1 + below(12); tasks > 0 || wave_; --tasks) add_task(tasks > 1);
  }

 private:
  struct Sender {
    std::string name;
    Scopes scopes;
    int credits = 0;
  };

  int below(size_t bound) { return static_cast<int>(chance_() % bound); }
  int some_credits() { return below(10) == 0 ? -1 : 1 + below(3); }

  pb::Task& new_task(pb::Task::Type type) {
    pb::Task& task = builder.task(cat("t", builder.graph.tasks_size()), type);
    task.set_rank(below(kRanks));
    return task;
  }

  /// Returns the scopes of the messages that the task gets.
  Scopes add_upstreams(const std::string& name, bool needs_one) {
    std::optional<Scopes> scopes;
    if (const auto start = std::exchange(wave_, std::nullopt)) {
      builder.edge(start->name, name, start->credits);
      scopes = start->scopes;
    }
    for (int tries = senders_.empty() ? 0 : below(4) + (needs_one ? 1 : 0); tries > 0; --tries) {
      const Sender& sender = senders_[below(senders_.size())];
      if (scopes && *scopes != sender.scopes && below(25) > 0) continue;
      builder.edge(sender.name, name, some_credits());
      if (!scopes) scopes = sender.scopes;
    }
    return scopes.value_or(every_scope_);
  }

  void add_task(bool may_start) {
    auto type = static_cast<pb::Task::Type>(below(pb::Task::Type_ARRAYSIZE));
    if (type == pb::Task::START && !may_start) type = pb::Task::COMPUTE;
    if (type == pb::Task::SINK && senders_.empty()) type = pb::Task::COMPUTE;
    if (type == pb::Task::SOURCE && wave_) type = pb::Task::COMPUTE;
    pb::Task& task = new_task(type);
    if (type == pb::Task::SOURCE) return senders_.push_back({task.name(), every_scope_});
    const Scopes scopes = add_upstreams(task.name(), type == pb::Task::SINK);
    if (type == pb::Task::SINK) return;
    if (type == pb::Task::AMPLIFIER) return add_gates(task, scopes);
    if (type == pb::Task::COND) {
      const std::string exit = add_loop(task.name(), 0);
      firings[exit] = scopes;
      return senders_.push_back({exit, scopes});
    }
    firings[task.name()] = scopes;
    if (type == pb::Task::COMPUTE) return senders_.push_back({task.name(), scopes});
    wave_ = {task.name(), scopes, some_divisor(every_scope_.size())};
  }

  int some_divisor(size_t count) {
    return static_cast<int>(std::gcd(std::max<size_t>(count, 1), 1 + below(6)));
  }

  void add_gates(pb::Task& task, const Scopes& received) {
    task.set_reply_up_per_steps(received.size() < 24 ? 1 + below(3) : 1);
    Scopes& fires = firings[task.name()];
    for (const int scope : received) fires.insert(fires.end(), task.reply_up_per_steps(), scope);
    task.set_send_down_per_steps(below(15) == 0 ? 2 : some_divisor(fires.size()));
    task.set_run_per_steps(1 + below(3));
    task.set_run_at_offset(below(task.run_per_steps()));
    Scopes sent;
    const int interval = task.send_down_per_steps();
    for (int i = interval - 1; i < std::ssize(fires); i += interval) sent.push_back(fires[i]);
    senders_.push_back({task.name(), sent});
  }

  /// Returns the Compute that follows the loop.
  std::string add_loop(const std::string& cond, int depth) {
    std::vector<std::string> body{cond};
    std::set<std::string> loose_ends;
    auto add_to_body = [&](const std::string& name) {
      for (int edges = 1 + below(2); edges > 0; --edges) {
        const std::string& upstream = body[below(body.size())];
        builder.edge(upstream, name, some_credits());
        loose_ends.erase(upstream);
      }
    };
    for (int tasks = below(4); tasks > 0; --tasks) {
      const bool nests = depth < 2 && below(5) == 0;
      std::string name = new_task(nests ? pb::Task::COND : pb::Task::COMPUTE).name();
      add_to_body(name);
      if (nests) name = add_loop(name, depth + 1);
      loop_of[name] = cond;
      body.push_back(name);
      loose_ends.insert(name);
    }
    const std::string tail = new_task(pb::Task::COMPUTE).name();
    add_to_body(tail);
    for (const std::string& name : loose_ends) builder.edge(name, tail, some_credits());
    loop_of[tail] = cond;
    builder.edge(tail, cond, some_credits(), pb::Edge::LOOP);
    std::string exit = new_task(pb::Task::COMPUTE).name();
    builder.edge(cond, exit, some_credits(), pb::Edge::STOP_LOOP);
    return exit;
  }

  std::mt19937_64 chance_;
  Scopes every_scope_;
  std::vector<Sender> senders_;
  /// A Start, which the next task must follow.
  std::optional<Sender> wave_;

 public:
  GraphBuilder builder;
  /// Of the tasks outside loops.
  std::map<std::string, Scopes> firings;
  /// The Cond of each Compute in a loop.
  std::map<std::string, std::string> loop_of;
};

/// Each loop goes round as often as the seed says.
ShuffledRun run_with_random_trips(const pb::TaskGraph& graph, uint64_t seed) {
  return {graph, seed, [chance = std::mt19937_64(seed)](const pb::Task& task, int) mutable {
            return task.type() == pb::Task::COND && chance() % 2 == 0;
          }};
}

bool drains(pb::TaskGraph graph, uint64_t seed) {
  add_source_and_sink(graph);
  return run_with_random_trips(graph, seed).drained();
}

void expect_each_micro_batch_to_run_once(const RandomGraph& random, uint64_t seed) {
  const ShuffledRun run = run_with_random_trips(checked_graph(random.builder.graph, kRanks), seed);
  EXPECT_TRUE(run.drained());
  EXPECT_TRUE(run.every_sink_finished_once());
  for (const auto& [name, scopes] : random.firings) EXPECT_EQ(run.scopes_of(name), scopes) << name;
  for (const auto& [name, cond] : random.loop_of) {
    std::multiset<int> trips;
    for (const auto& each : run.fired) {
      if (each.name == cond && each.condition) trips.insert(each.scope);
    }
    const std::vector<int> scopes = run.scopes_of(name);
    EXPECT_EQ(std::multiset(scopes.begin(), scopes.end()), trips) << name;
  }
}

/// Enlarges the buffers as the message says, and expects that no smaller ones would do.
void follow_advice(GraphBuilder& builder, const std::string& message, uint64_t seed) {
  static const std::regex advice(R"(buffer from '(\w+)' to '(\w+)' from \d+ to (\d+))");
  const std::vector<std::smatch> buffers(
      std::sregex_iterator(message.begin(), message.end(), advice), std::sregex_iterator());
  for (const auto& buffer : buffers) builder.edge(buffer[1], buffer[2], std::stoi(buffer[3]));
  for (const auto& buffer : buffers) {
    GraphBuilder smaller = builder;
    smaller.edge(buffer[1], buffer[2], std::stoi(buffer[3]) - 1);
    EXPECT_FALSE(drains(smaller.graph, seed));
  }
}

pb::TaskGraph without_limits(pb::TaskGraph graph) {
  for (pb::Edge& edge : *graph.mutable_edges()) {
    const bool is_wave = graph.tasks(static_cast<int>(edge.source())).type() == pb::Task::START;
    if (!is_wave) edge.set_credits(-1);
  }
  return graph;
}

TEST(Firing, OnRandomGraphsAndOrdersTheCheckAgreesWithTheRun) {
  std::map<std::string, int> call_results;
  for (uint64_t seed = 0; seed < 4000 && !HasFailure(); ++seed) {
    RandomGraph random(seed);
    const pb::TaskGraph& graph = random.builder.graph;
    const std::string refusal = refusal_of([&] { checked_graph(graph, kRanks); });
    SCOPED_TRACE(cat("seed ", seed, ": ", refusal));
    if (refusal.starts_with("the graph would stall, whatever its buffers")) {
      ++call_results["hopeless"];
      EXPECT_FALSE(drains(graph, seed));
      EXPECT_FALSE(drains(without_limits(graph), seed));
      continue;
    }
    ++call_results[refusal.empty() ? "accepted" : "cured"];
    if (!refusal.empty()) {
      EXPECT_THAT(refusal, testing::HasSubstr(" waits for a credit from "));
      EXPECT_FALSE(drains(graph, seed));
      follow_advice(random.builder, refusal, seed);
    }
    for (const uint64_t order : {seed, ~seed}) expect_each_micro_batch_to_run_once(random, order);
  }
  EXPECT_GT(call_results["accepted"], 2000);
  EXPECT_GT(call_results["cured"], 100);
  EXPECT_GT(call_results["hopeless"], 100);
}

}  // namespace
}  // namespace tugline
