#include "runtime/serving/batch_scheduler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <random>

namespace tugline {
namespace {

using TokenList = std::vector<int64_t>;

constexpr int64_t kFailingToken = 99;

/// A language model whose next token depends on all before it.
int64_t token_after(const TokenList& tokens) {
  uint64_t state = 1;
  for (const int64_t token : tokens) state = state * 6364136223846793005U + token + 1;
  return static_cast<int64_t>(state >> 61);
}

TokenList continuation_of(TokenList tokens, int64_t count) {
  for (int64_t i = 0; i < count; ++i) tokens.push_back(token_after(tokens));
  return {tokens.end() - count, tokens.end()};
}

/// Plays the stages. Their caches hold the tokens themselves, so a wrong block gives wrong tokens.
class PlayedStages {
 public:
  PlayedStages(const BatchLimits& limits, bool is_paged) : scheduler(limits), limits_(limits) {
    model_.add_decoders()->set_is_paged(is_paged);
  }

  BatchScheduler::CallPtr generate(const TokenList& prompt, int64_t count) {
    pb::Generation generation;
    generation.mutable_prompt()->Assign(prompt.begin(), prompt.end());
    generation.set_max_new_tokens(count);
    BatchScheduler::CallPtr call = make_sequence(model_, generation, {}, limits_.cache_tokens());
    scheduler.add(call);
    return call;
  }

  /// Fills the pipeline, and finishes its oldest batch. Returns false if there is none.
  bool advance() {
    while (std::ssize(pipeline) < limits_.stages) {
      std::optional<Batch> batch = scheduler.next_batch();
      if (!batch) break;
      pipeline.push_back(std::move(*batch));
    }
    if (pipeline.empty()) return false;
    Batch batch = std::move(pipeline.front());
    pipeline.pop_front();
    compute(batch);
    scheduler.finish(std::move(batch));
    return true;
  }

  void drain() {
    for (int steps = 0; advance(); ++steps) ASSERT_LT(steps, 10000);
  }

  BatchScheduler scheduler;
  std::deque<Batch> pipeline;
  /// The number of new tokens of each member, for each batch.
  std::vector<TokenList> counts;
  std::map<int64_t, int64_t> slots;
  std::map<uint64_t, TokenList> own_caches;

 private:
  void compute(Batch& batch) {
    for (const uint64_t call : batch.header.ended()) own_caches.erase(call);
    const std::vector<at::Tensor> feeds = std::exchange(batch.tensors, {});
    const bool is_paged = model_.decoders(0).is_paged();
    for (size_t i = is_paged ? 0 : 1; i < (is_paged ? 1 : feeds.size()); i += 2) {
      if (!feeds[i].eq(kFailingToken).any().item<bool>()) continue;
      batch.header.mutable_failure()->set_message("out of range");
      return;
    }
    counts.emplace_back();
    int64_t done = 0;
    for (pb::BatchMember& member : *batch.header.mutable_members()) {
      const int64_t* fresh = is_paged
                                 ? feeds[0].const_data_ptr<int64_t>() + done
                                 : feeds[2 * counts.back().size() + 1].const_data_ptr<int64_t>();
      done += counts.back().emplace_back(member.count());
      member.set_token(
          token_after(is_paged ? extend_pages(member, fresh) : extend_own(member, fresh)));
    }
    if (is_paged) {
      EXPECT_LE(done, limits_.max_batch_tokens);
    }
  }

  TokenList extend_pages(const pb::BatchMember& member, const int64_t* fresh) {
    TokenList tokens;
    for (int i = 0; i < member.past() + member.count(); ++i) {
      const int64_t block = member.blocks().at(i / static_cast<int>(kKvBlockSize));
      EXPECT_LT(block, limits_.kv_blocks);
      int64_t& slot = slots[block * kKvBlockSize + i % kKvBlockSize];
      tokens.push_back(i < member.past() ? slot : slot = fresh[i - member.past()]);
    }
    return tokens;
  }

  TokenList extend_own(const pb::BatchMember& member, const int64_t* fresh) {
    TokenList& tokens = own_caches[member.call()];
    EXPECT_EQ(std::ssize(tokens), member.past());
    tokens.insert(tokens.end(), fresh, fresh + member.count());
    return tokens;
  }

  BatchLimits limits_;
  pb::ExportedModel model_;
};

TEST(BatchScheduler, SpendsItsBudgetOnDecodeStepsFirstAndThenOnChunksOfPrompts) {
  PlayedStages stages({.max_running = 4, .max_batch_tokens = 8, .kv_blocks = 9}, true);
  stages.generate({1, 2, 3}, 4);
  stages.generate(TokenList(16, 5), 1);
  stages.generate({4, 4, 4, 4}, 1);
  stages.drain();
  EXPECT_EQ(stages.counts, (std::vector<TokenList>{{3, 5}, {1, 7}, {1, 4, 3}, {1, 1}}));
}

TEST(BatchScheduler, GivesEachStageAShareOfTheSequences) {
  PlayedStages stages({.max_running = 6, .stages = 3, .max_batch_tokens = 64, .kv_blocks = 99},
                      true);
  for (int i = 0; i < 6; ++i) stages.generate({i}, 5);
  stages.advance();
  EXPECT_EQ(stages.pipeline.size(), 2);
  stages.drain();
  EXPECT_THAT(std::span(stages.counts).first(12), testing::Each(TokenList{1, 1}));
}

TEST(BatchScheduler, ComputesASharedPrefixOnceEvenWithinOneBatch) {
  PlayedStages stages({.max_running = 4, .max_batch_tokens = 64, .kv_blocks = 9}, true);
  stages.generate(TokenList(35, 5), 1);
  const auto second = stages.generate(TokenList(32, 5), 1);
  stages.drain();
  const auto later = stages.generate(TokenList(40, 5), 1);
  stages.drain();
  EXPECT_EQ(stages.counts, (std::vector<TokenList>{{35, 16}, {8}}));
  EXPECT_EQ(second->answer.cached_tokens, 16);
  EXPECT_EQ(later->answer.cached_tokens, 32);
}

TEST(BatchScheduler, TouchesNoMoreMemoryForOldPrefixesUnlessItMayFillItsCache) {
  for (const bool fills : {false, true}) {
    PlayedStages stages({.max_batch_tokens = 512, .kv_blocks = 999, .fills_cache = fills}, true);
    for (int i = 0; i < 40; ++i) stages.generate(TokenList(10 * kKvBlockSize, i), 1);
    stages.drain();
    const int64_t blocks = std::ssize(stages.slots) / kKvBlockSize;
    EXPECT_THAT(blocks, fills ? testing::Matcher<int64_t>(400) : testing::Lt(256 + 20));
  }
}

TEST(BatchScheduler, GivesEachSequenceItsOwnTokensUnderPreemptionCancellationAndFailure) {
  int64_t preemptions = 0, cached_tokens = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    PlayedStages stages({.max_running = 2 + below(6),
                         .stages = 1 + below(3),
                         .max_batch_tokens = 3 + below(40),
                         .kv_blocks = 6 + below(8)},
                        seed % 3 > 0);
    std::vector<std::tuple<BatchScheduler::CallPtr, TokenList, int64_t>> calls;
    for (int i = 0; i < 12; ++i) {
      TokenList prompt(below(50), below(2));
      prompt.push_back(below(12) == 0 ? kFailingToken : below(4));
      const int count = 1 + below(40);
      calls.emplace_back(stages.generate(prompt, count), prompt, count);
      for (int steps = below(12); steps > 0; --steps) stages.advance();
      if (below(4) == 0) std::get<0>(calls[below(i + 1)])->answer.fail({});
      stages.scheduler.sweep();
    }
    stages.drain();
    for (const auto& [call, prompt, count] : calls) {
      const Answer& answer = call->answer;
      const bool is_cancelled = answer.failure && answer.failure->message().empty();
      EXPECT_EQ(answer.failure.has_value(), is_cancelled || prompt.back() == kFailingToken);
      EXPECT_EQ(answer.tokens,
                continuation_of(prompt, answer.failure ? std::ssize(answer.tokens) : count));
    }
    const pb::ServingStats stats = stages.scheduler.stats();
    EXPECT_EQ(stages.scheduler.size() + stats.kv_cache_tokens_used(), 0);
    EXPECT_THAT(stages.own_caches, testing::IsEmpty());
    preemptions += stats.preemptions();
    cached_tokens += stats.cached_tokens();
  }
  EXPECT_GT(std::min(preemptions, cached_tokens), 0);
}

}  // namespace
}  // namespace tugline
