#include "runtime/exec/kernel_settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/DefaultDtype.h>

#include <limits>
#include <string>

#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

bool allows_bfloat16_matmuls(const at::Context& context) {
  return context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL) ==
         at::Float32Precision::BF16;
}

bool allows_tf32(const at::Context& context, at::Float32Op op) {
  return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
}

bool flushes_denormals() {
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  return smallest_normal / 2 == 0;
}

void apply_gpu_settings(const pb::KernelSettings& settings) {
  using enum at::CuBLASReductionOption;
  const pb::KernelSettings current = current_kernel_settings();
  at::Context& context = at::globalContext();
  auto allow_tf32 = [&](at::Float32Op op, bool allows) {
    if (allows == allows_tf32(context, op)) return;
    context.setFloat32Precision(at::Float32Backend::CUDA, op,
                                allows ? at::Float32Precision::TF32 : at::Float32Precision::IEEE);
  };
  if (settings.tf32_matmul() != current.tf32_matmul())
    context.setAllowTF32CuBLAS(settings.tf32_matmul());
  if (settings.tf32_convolutions() != current.tf32_convolutions())
    context.setAllowTF32CuDNN(settings.tf32_convolutions());
  allow_tf32(at::Float32Op::CONV, settings.tf32_convolutions());
  allow_tf32(at::Float32Op::RNN, settings.tf32_rnns());
  if (settings.cudnn_benchmark() != current.cudnn_benchmark())
    context.setBenchmarkCuDNN(settings.cudnn_benchmark());
  if (settings.without_cudnn() != current.without_cudnn())
    context.setUserEnabledCuDNN(!settings.without_cudnn());
  if (settings.deterministic_cudnn() != current.deterministic_cudnn())
    context.setDeterministicCuDNN(settings.deterministic_cudnn());
  if (settings.float16_reduction() != current.float16_reduction()) {
    const auto option = static_cast<at::CuBLASReductionOption>(settings.float16_reduction());
    context.setAllowFP16ReductionCuBLAS(option == AllowReducedPrecisionWithSplitK,
                                        option != DisallowReducedPrecisionDisallowSplitK);
  }
  if (settings.bfloat16_reduction() != current.bfloat16_reduction()) {
    const auto option = static_cast<at::CuBLASReductionOption>(settings.bfloat16_reduction());
    context.setAllowBF16ReductionCuBLAS(option == AllowReducedPrecisionWithSplitK,
                                        option != DisallowReducedPrecisionDisallowSplitK);
  }
  if (settings.float16_accumulation() != current.float16_accumulation())
    context.setAllowFP16AccumulationCuBLAS(settings.float16_accumulation());
}

}  // namespace

pb::KernelSettings current_kernel_settings() {
  const at::Context& context = at::globalContext();
  pb::KernelSettings settings;
  settings.set_default_dtype(std::string(dtype_name(c10::get_default_dtype_as_scalartype())));
  settings.set_onednn(context.userEnabledMkldnn());
  settings.set_deterministic(context.deterministicAlgorithms());
  settings.set_deterministic_warn_only(context.deterministicAlgorithmsWarnOnly());
  settings.set_bfloat16_matmul(allows_bfloat16_matmuls(context));
  settings.set_flush_denormals(flushes_denormals());
  settings.set_tf32_matmul(allows_tf32(context, at::Float32Op::MATMUL));
  settings.set_tf32_convolutions(allows_tf32(context, at::Float32Op::CONV));
  settings.set_cudnn_benchmark(context.benchmarkCuDNN());
  settings.set_tf32_rnns(allows_tf32(context, at::Float32Op::RNN));
  settings.set_without_cudnn(!context.userEnabledCuDNN());
  settings.set_deterministic_cudnn(context.deterministicCuDNN());
  settings.set_float16_reduction(static_cast<int>(context.allowFP16ReductionCuBLAS()));
  settings.set_bfloat16_reduction(static_cast<int>(context.allowBF16ReductionCuBLAS()));
  settings.set_float16_accumulation(context.allowFP16AccumulationCuBLAS());
  return settings;
}

void apply_kernel_settings(const pb::KernelSettings& settings) {
  const pb::KernelSettings current = current_kernel_settings();
  at::Context& context = at::globalContext();
  if (settings.default_dtype() != current.default_dtype()) {
    c10::set_default_dtype(c10::scalarTypeToTypeMeta(parse_dtype(settings.default_dtype())));
  }
  if (settings.flush_denormals() != current.flush_denormals()) {
    at::Context::setFlushDenormal(settings.flush_denormals());
  }
  if (settings.onednn() != current.onednn()) context.setUserEnabledMkldnn(settings.onednn());
  if (settings.deterministic() != current.deterministic() ||
      settings.deterministic_warn_only() != current.deterministic_warn_only()) {
    context.setDeterministicAlgorithms(settings.deterministic(),
                                       settings.deterministic_warn_only());
  }
  if (settings.bfloat16_matmul() != current.bfloat16_matmul()) {
    context.setFloat32MatmulPrecision(settings.bfloat16_matmul() ? "medium" : "highest");
  }
  apply_gpu_settings(settings);
}

int kernel_threads() { return at::get_num_threads(); }

void set_kernel_threads(int count) {
  // A thread's first query applies libtorch's default, which must not come later and undo this.
  static_cast<void>(at::get_num_threads());
  at::set_num_threads(count);
}

}  // namespace tugline
