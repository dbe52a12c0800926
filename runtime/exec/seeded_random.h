#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>

namespace tugline {

/// Added to the ordinal of an op that draws the same numbers in all micro-batches of a step.
inline constexpr int kOnceAStep = 1 << 22;

/// The seeds of one micro-batch's random ops. They do not depend on the rank or the layout.
class RandomStream {
 public:
  RandomStream() = default;
  RandomStream(uint64_t seed, uint64_t step, uint64_t micro_batch);

  /// An op that runs again, as in a loop, gets another seed each time. A negative ordinal marks a
  /// recomputed op, which gets the last seed of the original.
  uint64_t next_seed(int ordinal);
  /// The same for a GPU, whose ops share a seed and differ in `offset_of`. A graph of many random
  /// ops then needs only one seed for each replay.
  uint64_t next_shared_seed(int ordinal);
  static uint64_t offset_of(int ordinal);

 private:
  uint64_t count_draw(int ordinal);
  uint64_t key_for(int ordinal) const;

  uint64_t step_key_ = 0;
  uint64_t key_ = 0;
  std::map<int, uint64_t> draws_;
};

at::Generator new_generator(c10::Device device);

/// Seeds a generator of any device for the op with that ordinal.
void seed_for(int ordinal, RandomStream& random, at::Generator& generator);

/// Seeds torch's default generator while it lives, for an op that takes no other, and then puts the
/// state back: on rank 0 that generator is the user's.
class BorrowedDefaultGenerator {
 public:
  BorrowedDefaultGenerator(int ordinal, RandomStream& random, c10::Device device);
  BorrowedDefaultGenerator(const BorrowedDefaultGenerator&) = delete;
  BorrowedDefaultGenerator& operator=(const BorrowedDefaultGenerator&) = delete;
  ~BorrowedDefaultGenerator();

 private:
  at::Generator generator_;
  at::Tensor saved_state_;
};

}  // namespace tugline
