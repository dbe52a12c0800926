#include "runtime/exec/seeded_random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <algorithm>
#include <mutex>

namespace tugline {
namespace {

/// SplitMix64's output function.
uint64_t mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15U;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
  return bits ^ (bits >> 31U);
}

}  // namespace

RandomStream::RandomStream(uint64_t seed, uint64_t step, uint64_t micro_batch)
    : step_key_(mix(mix(seed) + step)), key_(mix(step_key_ + micro_batch)) {}

uint64_t RandomStream::key_for(int ordinal) const {
  return std::abs(ordinal) >= kOnceAStep ? step_key_ : key_;
}

uint64_t RandomStream::count_draw(int ordinal) {
  // The original may have run on another rank.
  return ordinal > 0 ? draws_[ordinal]++ : std::max<uint64_t>(draws_[-ordinal], 1) - 1;
}

uint64_t RandomStream::next_seed(int ordinal) {
  const uint64_t first = mix(key_for(ordinal) + static_cast<uint64_t>(std::abs(ordinal)));
  const uint64_t earlier_draws = count_draw(ordinal);
  return earlier_draws == 0 ? first : mix(first + earlier_draws);
}

uint64_t RandomStream::next_shared_seed(int ordinal) {
  return mix(mix(key_for(ordinal)) + count_draw(ordinal));
}

uint64_t RandomStream::offset_of(int ordinal) {
  // No op draws so many numbers.
  constexpr unsigned kBitsForAnOp = 40;
  return static_cast<uint64_t>(std::abs(ordinal)) << kBitsForAnOp;
}

void seed_for(int ordinal, RandomStream& random, at::Generator& generator) {
  if (generator.device().is_cpu()) return generator.set_current_seed(random.next_seed(ordinal));
  generator.set_current_seed(random.next_shared_seed(ordinal));
  generator.set_offset(RandomStream::offset_of(ordinal));
}

at::Generator new_generator(c10::Device device) {
  if (device.is_cpu()) return at::detail::createCPUGenerator();
  return at::globalContext()
      .getAcceleratorHooksInterface(device.type())
      .getNewGenerator(device.index());
}

BorrowedDefaultGenerator::BorrowedDefaultGenerator(int ordinal, RandomStream& random,
                                                   c10::Device device)
    : generator_(at::globalContext().defaultGenerator(device)) {
  const std::scoped_lock lock(generator_.mutex());
  saved_state_ = generator_.get_state();
  seed_for(ordinal, random, generator_);
}

BorrowedDefaultGenerator::~BorrowedDefaultGenerator() {
  const std::scoped_lock lock(generator_.mutex());
  generator_.set_state(saved_state_);
}

}  // namespace tugline
