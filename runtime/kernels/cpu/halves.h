#pragma once

#include <array>
#include <type_traits>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/cpu/simd.h"

/// Loads and stores of 16-bit numbers, which are float32 while they are in registers.
namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class Number>
concept HalfNumber = std::is_enum_v<Number>;

using Halves = uint16_t __attribute__((vector_size(kSimdWidth * sizeof(uint16_t))));

/// Calls `visit` with a value of the format's type.
template <class Visit>
void visit_format(Half format, const Visit& visit) {
  format == Half::kBfloat16 ? visit(Bfloat16{}) : visit(Float16{});
}

// GCC converts vectors of 16-bit numbers in parts, or lane by lane, so x86 gets intrinsics.
#if defined(TUGLINE_SIMD_INTRINSICS) && TUGLINE_SIMD_WIDTH == 16
// Without a mask, GCC warns of these intrinsics' uninitialised operand.
inline constexpr __mmask16 kAllLanes = 0xffff;
TUGLINE_SIMD_INLINE Bits extend(Halves x) {
  return Bits(_mm512_maskz_cvtepu16_epi32(kAllLanes, __m256i(x)));
}
TUGLINE_SIMD_INLINE Halves truncate(Bits x) {
  return Halves(_mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(x)));
}
TUGLINE_SIMD_INLINE Floats widen(Halves x, Float16 /*format*/) {
  return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(x));
}
TUGLINE_SIMD_INLINE Halves narrow(Floats x, Float16 /*format*/) {
  return Halves(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(TUGLINE_SIMD_INTRINSICS)
TUGLINE_SIMD_INLINE Bits extend(Halves x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
TUGLINE_SIMD_INLINE Halves truncate(Bits x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
}
TUGLINE_SIMD_INLINE Floats widen(Halves x, Float16 /*format*/) {
  return _mm256_cvtph_ps(__m128i(x));
}
TUGLINE_SIMD_INLINE Halves narrow(Floats x, Float16 /*format*/) {
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#else
using Float16s = _Float16 __attribute__((vector_size(sizeof(Halves))));
TUGLINE_SIMD_INLINE Bits extend(Halves x) { return __builtin_convertvector(x, Bits); }
TUGLINE_SIMD_INLINE Halves truncate(Bits x) { return __builtin_convertvector(x, Halves); }
TUGLINE_SIMD_INLINE Floats widen(Halves x, Float16 /*format*/) {
  return __builtin_convertvector(Float16s(x), Floats);
}
TUGLINE_SIMD_INLINE Halves narrow(Floats x, Float16 /*format*/) {
  return Halves(__builtin_convertvector(x, Float16s));
}
#endif

TUGLINE_SIMD_INLINE Floats widen(Halves x, Bfloat16 /*format*/) { return Floats(extend(x) << 16); }

/// Rounds to the nearest, and a tie to the even. The carry could turn a NaN into a number.
TUGLINE_SIMD_INLINE Halves narrow(Floats x, Bfloat16 /*format*/) {
  const auto bits = Bits(x);
  const Bits nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return truncate(x == x ? nearest : Bits{} + 0x7fc0);  // NOLINT(misc-redundant-expression)
}

template <HalfNumber Number>
TUGLINE_SIMD_INLINE Floats rounded_to(Floats x) {
  return widen(narrow(x, Number{}), Number{});
}

template <HalfNumber Number>
TUGLINE_SIMD_INLINE Floats load(const Number* source, int64_t count = kSimdWidth) {
  Halves x{};
  std::memcpy(&x, source, count * sizeof(Number));
  return widen(x, Number{});
}

template <HalfNumber Number>
TUGLINE_SIMD_INLINE void store(Number* target, Floats x, int64_t count = kSimdWidth) {
  const Halves halves = narrow(x, Number{});
  std::memcpy(target, &halves, count * sizeof(Number));
}

template <class From, class To>
TUGLINE_SIMD void convert(const From* source, To* target, int64_t count) {
  int64_t i = 0;
#pragma GCC unroll 4
  for (; i + kSimdWidth <= count; i += kSimdWidth) store(target + i, load(source + i));
  if (i < count) store(target + i, load(source + i, count - i), count - i);
}

inline void widen_all(Half format, const uint16_t* source, float* target, int64_t count) {
  visit_format(format, [&]<class Number>(Number) {
    convert(reinterpret_cast<const Number*>(source), target, count);
  });
}

inline void narrow_all(Half format, const float* source, uint16_t* target, int64_t count) {
  visit_format(format, [&]<class Number>(Number) {
    convert(source, reinterpret_cast<Number*>(target), count);
  });
}

}  // namespace tugline::cpu::TUGLINE_SIMD_NAMESPACE
