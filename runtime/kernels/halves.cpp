#include "runtime/kernels/halves.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <strings.h>

#include <array>
#include <cstdlib>

#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

/// It follows `ONEDNN_MAX_CPU_ISA`. A libtorch without oneDNN lacks the operator.
bool onednn_says(const char* question) {
  const auto handle = c10::Dispatcher::singleton().findSchema({question, ""});
  if (!handle) return false;
  torch::jit::Stack stack;
  handle->callBoxed(stack);
  return stack.front().toBool();
}

bool has_avx512_bfloat16() {
  for (const char* name : {"ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"}) {
    const char* limit = std::getenv(name);
    for (const char* without : {"AVX512_CORE", "AVX512_CORE_VNNI"}) {
      if (limit != nullptr && strcasecmp(limit, without) == 0) return false;
    }
  }
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace

bool has_half_instructions(c10::ScalarType dtype) {
  static const bool is_wide = cpu::kernels().simd_width == cpu::kMaxSimdWidth;
  // oneDNN also says yes where it emulates bfloat16, more slowly than our kernel multiplies it.
  static const bool bfloat16 =
      is_wide && has_avx512_bfloat16() && onednn_says("mkldnn::_is_mkldnn_bf16_supported");
  static const bool float16 = is_wide && onednn_says("mkldnn::_is_mkldnn_fp16_supported");
  return at::globalContext().userEnabledMkldnn() && (dtype == at::kHalf ? float16 : bfloat16);
}

at::Tensor widened(const at::Tensor& tensor) {
  at::Tensor dense = tensor.resolve_neg().contiguous();
  if (!is_half(dense)) return dense;
  at::Tensor floats = new_floats(dense.sizes());
  parallel_for_ranges(dense.numel(), 1, [&](int64_t begin, int64_t end) {
    cpu::kernels().widen(half_format(dense.scalar_type()), halves_of(dense) + begin,
                         floats.mutable_data_ptr<float>() + begin, end - begin);
  });
  return floats;
}

at::Tensor narrowed(const at::Tensor& floats, c10::ScalarType dtype) {
  if (!is_half(dtype)) return floats;
  at::Tensor halves = at::detail::empty_cpu(floats.sizes(), dtype);
  parallel_for_ranges(floats.numel(), 1, [&](int64_t begin, int64_t end) {
    cpu::kernels().narrow(half_format(dtype), floats_of(floats) + begin, halves_of(halves) + begin,
                          end - begin);
  });
  return halves;
}

void add_halves(const at::Tensor& sum, const at::Tensor& addend) {
  constexpr int64_t kAtOnce = 1024;
  const at::Tensor dense = addend.contiguous();
  parallel_for_ranges(dense.numel(), 1, [&](int64_t begin, int64_t end) {
    std::array<float, kAtOnce> terms;  // NOLINT(*-member-init)
    for (; begin < end; begin += kAtOnce) {
      const int64_t count = std::min(kAtOnce, end - begin);
      float* sums = sum.mutable_data_ptr<float>() + begin;
      cpu::kernels().widen(half_format(dense.scalar_type()), halves_of(dense) + begin, terms.data(),
                           count);
      cpu::kernels().apply(cpu::Operation::kAdd, sums, terms.data(), sums, count);
    }
  });
}

void cast_into(const at::Tensor& copy, const at::Tensor& weight) {
  if (copy.sizes() != weight.sizes() || copy.strides() != weight.strides())
    copy.set_(at::empty_like(weight, copy.options()));
  copy.copy_(weight);
}

}  // namespace tugline
