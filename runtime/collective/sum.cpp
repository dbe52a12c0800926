#include "runtime/collective/sum.h"

#include <algorithm>
#include <array>
#include <cfenv>
#include <cstdint>

#include "runtime/base/error.h"

namespace tugline {
namespace {

class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;
  ~DefaultFloatEnvironment() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_{};
};

template <class Number, class Wide = Number>
void sum_as(std::span<const std::byte* const> terms, std::span<std::byte> sum) {
  // The partial sums stay in the L1 cache.
  constexpr size_t kBlock = 1024;
  std::array<Wide, kBlock> partial;
  const size_t elements = sum.size() / sizeof(Number);
  for (size_t begin = 0; begin < elements; begin += kBlock) {
    const size_t count = std::min(kBlock, elements - begin);
    auto block = [&](size_t term) { return reinterpret_cast<const Number*>(terms[term]) + begin; };
    const Number* const first = block(0);
    const Number* const second = block(1);
    for (size_t i = 0; i < count; ++i)
      partial[i] = static_cast<Wide>(first[i]) + static_cast<Wide>(second[i]);
    for (size_t term = 2; term < terms.size(); ++term) {
      const Number* const next = block(term);
      for (size_t i = 0; i < count; ++i) partial[i] += static_cast<Wide>(next[i]);
    }
    std::copy_n(partial.data(), count, reinterpret_cast<Number*>(sum.data()) + begin);
  }
}

}  // namespace

void sum_arrays(c10::ScalarType dtype, std::span<const std::byte* const> terms,
                std::span<std::byte> sum) {
  const DefaultFloatEnvironment same_on_all_ranks;
  switch (c10::toRealValueType(dtype)) {
    case c10::kFloat:
      return sum_as<float>(terms, sum);
    case c10::kDouble:
      return sum_as<double>(terms, sum);
    case c10::kHalf:
      return sum_as<c10::Half, float>(terms, sum);
    case c10::kBFloat16:
      return sum_as<c10::BFloat16, float>(terms, sum);
    case c10::kBool:
      return sum_as<bool, uint32_t>(terms, sum);
    // Unsigned sums wrap around as torch's signed ones do.
    case c10::kByte:
    case c10::kChar:
      return sum_as<uint8_t>(terms, sum);
    case c10::kShort:
      return sum_as<uint16_t>(terms, sum);
    case c10::kInt:
      return sum_as<uint32_t>(terms, sum);
    case c10::kLong:
      return sum_as<uint64_t>(terms, sum);
    default:
      throw Error(pb::Failure::CONFIG, "ranks cannot add up tensors of dtype ", dtype);
  }
}

}  // namespace tugline
