#pragma once

#include <array>
#include <utility>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

template <Operation kOperation>
TUGLINE_SIMD_INLINE Floats evaluate(Floats a, Floats b) {
  using enum Operation;
  if constexpr (kOperation == kAdd) return a + b;
  if constexpr (kOperation == kSubtract) return a - b;
  if constexpr (kOperation == kMultiply) return a * b;
  if constexpr (kOperation == kDivide) return a / b;
  if constexpr (kOperation == kRelu) return at_least(a, 0);
  if constexpr (kOperation == kReluGradient) return b <= 0.F ? 0.F : a;
  if constexpr (kOperation == kTanh) return tanh(a);
  if constexpr (kOperation == kSigmoid) return gated(Floats{} + 1.F, a);
  if constexpr (kOperation == kGelu) return gelu(a);
  if constexpr (kOperation == kGeluGradient) return a * gelu_derivative(b);
  if constexpr (kOperation == kTanhGelu) return tanh_gelu(a);
  if constexpr (kOperation == kTanhGeluGradient) return a * tanh_gelu_derivative(b);
}

template <auto kFunction>
TUGLINE_SIMD void map(const float* a, const float* b, float* result, int64_t count) {
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + kSimdWidth <= count; i += kSimdWidth)
    store(result + i, kFunction(load(a + i), load(b + i)));
  if (const int64_t rest = count - i; rest > 0)
    store(result + i, kFunction(load(a + i, rest), load(b + i, rest)), rest);
}

template <size_t... kIndex>
constexpr auto elementwise_loops(std::index_sequence<kIndex...> /*operations*/) {
  return std::array{&map<evaluate<static_cast<Operation>(kIndex)>>...};
}

inline void apply(Operation operation, const float* a, const float* b, float* result,
                  int64_t count) {
  constexpr size_t kCount = static_cast<size_t>(Operation::kTanhGeluGradient) + 1;
  static constexpr auto kLoops = elementwise_loops(std::make_index_sequence<kCount>());
  kLoops.at(static_cast<size_t>(operation))(a, b, result, count);
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
