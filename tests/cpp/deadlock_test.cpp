// What the check says of the graphs that it refuses.

#include "runtime/schedule/deadlock.h"

#include "runtime/schedule/validation.h"
#include "tests/cpp/task_graphs.h"

namespace tugline {
namespace {

using testing::HasSubstr;

std::string refusal(const GraphBuilder& builder) {
  return refusal_of([&] { checked_graph(builder.graph, 2); });
}

GraphBuilder two_tasks() {
  GraphBuilder builder(4);
  builder.edge("a", "b");
  return builder;
}

GraphBuilder loop() {
  GraphBuilder builder(4);
  builder.task("cond", pb::Task::COND);
  builder.chain({"in", "cond", "body", "tail"});
  builder.edge("tail", "cond", 2, pb::Edge::LOOP);
  builder.edge("cond", "out", 2, pb::Edge::STOP_LOOP);
  return builder;
}

TEST(Deadlock, NamesTheCycleAndTheBufferToEnlarge) {
  GraphBuilder builder(4);
  builder.edge("read", "join", 1);
  builder.task("wave", pb::Task::START);
  builder.chain({"read", "wave", "join"}, 4);
  EXPECT_EQ(
      refusal(builder),
      "the graph would stall: 'read' waits for a credit from 'join', which waits for a message "
      "from 'wave', which waits for a message from 'read'. Enlarge the buffer from 'read' to "
      "'join' from 1 to 4");
  builder.edge("read", "join", 4);
  EXPECT_EQ(refusal(builder), "");
}

TEST(Deadlock, NamesACycleOfEdges) {
  GraphBuilder builder(1);
  builder.chain({"in", "a", "b", "c", "a"}, -1);
  EXPECT_THAT(refusal(builder), HasSubstr("whatever its buffers: 'a' waits for 'c', which waits "
                                          "for 'b', which waits for 'a'. Remove one"));
  builder = two_tasks();
  builder.edge("b", "b");
  EXPECT_THAT(refusal(builder), HasSubstr("'b' waits for 'b'"));
}

TEST(Deadlock, NamesCountsThatDoNotFit) {
  GraphBuilder builder(4);
  builder.task("sum", pb::Task::AMPLIFIER).set_send_down_per_steps(3);
  EXPECT_THAT(refusal(builder), HasSubstr("'sum' fires 4 times in a run of 4 micro-steps, and that "
                                          "is no multiple of its send_down_per_steps, 3"));
  builder.task("sum").set_send_down_per_steps(2);
  builder.edge("sum", "join");
  builder.task("join").set_max_run_times(4);
  EXPECT_THAT(refusal(builder), HasSubstr("'join' has max_run_times 4, but a run of 4 micro-steps "
                                          "fires it only 2 times"));
  builder.edge("each", "join");
  EXPECT_THAT(refusal(builder), HasSubstr("upstreams send messages for different micro-steps"));
}

TEST(Deadlock, TellsEachSinkHowManyMessagesToAwait) {
  GraphBuilder builder(6);
  builder.task("thirds", pb::Task::AMPLIFIER).set_send_down_per_steps(3);
  builder.task("twice", pb::Task::AMPLIFIER).set_reply_up_per_steps(2);
  const pb::TaskGraph graph = checked_graph(builder.graph, 1);
  std::vector<int> messages;
  for (const pb::Edge& edge : graph.edges()) {
    if (edge.target() == kSinkId) messages.push_back(edge.messages());
  }
  EXPECT_THAT(messages, testing::ElementsAre(2, 12));
}

TEST(Validation, NamesTheTaskOrEdgeAtFault) {
  using Mistake = void (*)(GraphBuilder&);
  const std::vector<std::pair<const char*, Mistake>> mistakes{
      {"no task nodes", [](GraphBuilder& b) { b.graph.clear_tasks(); }},
      {"micro-batches must be from 1", [](GraphBuilder& b) { b.graph.set_micro_steps(0); }},
      {"duplicate id 0", [](GraphBuilder& b) { b.task("c").set_id(0); }},
      {"'c' has a negative id", [](GraphBuilder& b) { b.task("c").set_id(-1); }},
      {"'b' is on the unknown rank 2", [](GraphBuilder& b) { b.task("b").set_rank(2); }},
      {"unknown task 7", [](GraphBuilder& b) { add_edge(b.graph, 0, 7, 1); }},
      {"two edges from 'a' to 'b'", [](GraphBuilder& b) { add_edge(b.graph, 0, 1, 1); }},
      {"from 'a' to 'b' has a buffer of 0", [](GraphBuilder& b) { b.edge("a", "b", 0); }},
      {"'a' has run_at_offset 1", [](GraphBuilder& b) { b.task("a").set_run_at_offset(1); }},
      {"only an Amplifier", [](GraphBuilder& b) { b.task("a").set_run_per_steps(2); }},
      {"leaves a Sink", [](GraphBuilder& b) { b.task("a").set_type(pb::Task::SINK); }},
      {"enters a Source", [](GraphBuilder& b) { b.task("b").set_type(pb::Task::SOURCE); }},
      {"must end at a Cond", [](GraphBuilder& b) { b.edge("b", "a", 1, pb::Edge::LOOP); }},
      {"must begin at a Cond", [](GraphBuilder& b) { b.edge("b", "c", 1, pb::Edge::STOP_LOOP); }},
      {"'a' is a Cond, and needs", [](GraphBuilder& b) { b.task("a").set_type(pb::Task::COND); }},
      {"exactly one downstream", [](GraphBuilder& b) { b.task("b").set_type(pb::Task::START); }},
      {"its buffer, 3, must divide its max_run_times, 4", [](GraphBuilder& b) {
         b.task("a").set_type(pb::Task::START);
         b.edge("a", "b", 3);
       }}};
  EXPECT_EQ(refusal(two_tasks()), "");
  for (const auto& [message, make] : mistakes) {
    GraphBuilder builder = two_tasks();
    make(builder);
    EXPECT_THAT(refusal(builder), HasSubstr(message));
  }
}

TEST(Validation, ALoopIsEnteredOnlyThroughItsCondAndCountsNoFirings) {
  GraphBuilder builder = loop();
  EXPECT_EQ(refusal(builder), "");
  builder.edge("in", "body");
  EXPECT_THAT(refusal(builder), HasSubstr("'body' has upstreams inside and outside the loop"));
  builder = loop();
  builder.edge("body", "aside");
  EXPECT_THAT(refusal(builder), HasSubstr("'aside' is in the loop of 'cond' and leads nowhere"));
  builder = loop();
  builder.task("body").set_type(pb::Task::AMPLIFIER);
  builder.task("body").set_run_per_steps(2);
  EXPECT_THAT(refusal(builder), HasSubstr("'body' counts its firings"));
}

TEST(Validation, ATypeIsOneOfSixInAnyLetterCase) {
  EXPECT_EQ(parse_task_type("amplifier"), pb::Task::AMPLIFIER);
  EXPECT_THAT(refusal_of([] { parse_task_type("Loop"); }), HasSubstr("unknown type 'Loop'"));
}

}  // namespace
}  // namespace tugline
