#include "runtime/tensor/buffer_pool.h"

#include <ATen/ops/empty.h>
#include <gtest/gtest.h>
#include <malloc.h>

#include <algorithm>
#include <random>
#include <span>
#include <thread>

namespace tugline {
namespace {

TEST(BufferPool, EverySizeGetsItsBufferBackAndItIsLargeEnough) {
  BufferPool pool(/*uses_arena=*/false);
  for (size_t bytes = 1; bytes < (size_t{1} << 27); bytes += bytes / 7 + 1) {
    void* buffer = pool.take(bytes);
    EXPECT_GE(malloc_usable_size(buffer), bytes);
    pool.give(buffer);
    void* again = pool.take(bytes);
    // malloc may round a tiny one up into the next class.
    EXPECT_TRUE(again == buffer || bytes < 4096) << bytes;
    pool.give(again);
  }
}

TEST(BufferPool, KeepsOnlyWhatWasTakenSinceTheLastTrim) {
  BufferPool pool(/*uses_arena=*/false);
  at::empty({1 << 20}, at::kByte);
  at::empty({1 << 22}, at::kByte);
  pool.trim();
  EXPECT_EQ(pool.idle_bytes(), 5 << 20);
  at::empty({1 << 20}, at::kByte);
  pool.trim();
  EXPECT_EQ(pool.idle_bytes(), 1 << 20);
}

TEST(BufferPool, OtherThreadsKeepNothingAndItsTensorsMayOutliveIt) {
  at::Tensor survivor;
  {
    const BufferPool pool;
    survivor = at::empty({1 << 20}).fill_(3);
    std::jthread([freed_there = at::empty({1 << 20})]() mutable { freed_there.reset(); }).join();
    EXPECT_EQ(pool.idle_bytes(), 0);
    EXPECT_EQ(Arena::shared().live_bytes() / survivor.nbytes(), 1);
  }
  EXPECT_EQ(survivor[-1].item<float>(), 3);
  survivor.reset();
  EXPECT_EQ(Arena::shared().resident_bytes(), 0);
}

constexpr size_t kMebibyte = size_t{1} << 20;

class ArenaTest : public testing::Test {
 protected:
  ArenaTest() { arena.add_user(); }

  std::vector<void*> take(int count, size_t bytes) {
    std::vector<void*> blocks(count);
    for (void*& block : blocks) block = arena.take(bytes);
    return blocks;
  }

  Arena arena{1024 * kMebibyte};
};

TEST_F(ArenaTest, FreedBlocksServeOneOfAnotherSize) {
  const std::vector<void*> blocks = take(8, 8 * kMebibyte);
  const size_t resident = arena.resident_bytes();
  for (const int i : {1, 5, 3, 2, 0, 7, 4, 6}) arena.give(blocks[i]);
  EXPECT_EQ(arena.take(64 * kMebibyte), blocks[0]);
  EXPECT_EQ(arena.resident_bytes(), resident);
}

TEST_F(ArenaTest, HolesThatAreTooSmallDoNotRaiseThePeak) {
  const std::vector<void*> blocks = take(8, 32 * kMebibyte);
  for (const int i : {0, 2, 4, 6}) arena.give(blocks[i]);
  arena.take(100 * kMebibyte);
  EXPECT_LE(arena.resident_bytes(), (256 + 16) * kMebibyte);
}

TEST_F(ArenaTest, KeepsOnlyThePagesThatWereUsedSinceTheLastTrim) {
  arena.give(arena.take(63 * kMebibyte));
  arena.trim();
  EXPECT_EQ(arena.resident_bytes(), 64 * kMebibyte);
  arena.give(arena.take(7 * kMebibyte));
  arena.trim();
  EXPECT_EQ(arena.resident_bytes(), 8 * kMebibyte);
}

TEST_F(ArenaTest, HasNoRoomBeyondItsCapacity) {
  EXPECT_EQ(arena.take(SIZE_MAX), nullptr);
  EXPECT_NE(arena.take(600 * kMebibyte), nullptr);
  EXPECT_EQ(arena.take(600 * kMebibyte), nullptr);
  EXPECT_EQ(Arena(0).take(1), nullptr);
}

TEST_F(ArenaTest, LiveBlocksKeepTheirContentsAndAlignment) {
  std::mt19937 chance(1);  // NOLINT(cert-msc*)
  std::array<std::span<uint8_t>, 16> slots;
  for (int turn = 0; turn < 400; ++turn) {
    const auto slot = static_cast<uint8_t>(chance() % slots.size());
    std::span<uint8_t>& block = slots[slot];
    if (!block.empty()) {
      ASSERT_EQ(std::ranges::count(block, slot + 1), std::ssize(block)) << turn;
      arena.give(block.data());
    }
    const size_t bytes = 1 + chance() % (chance() % 8 == 0 ? 8 * kMebibyte : kMebibyte / 8);
    block = {static_cast<uint8_t*>(arena.take(bytes)), bytes};
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.data()) % 64, 0);
    std::ranges::fill(block, slot + 1);
    if (turn % 20 == 0) arena.trim();
  }
}

}  // namespace
}  // namespace tugline
