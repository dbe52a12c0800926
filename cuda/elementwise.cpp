// `tugline_gpu::elementwise`: a fused chain of elementwise ops as one kernel, which
// NVRTC compiles at the first call.

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <cuda.h>
#include <nvrtc.h>
#include <torch/library.h>

#include <bit>
#include <map>
#include <mutex>

#include "runtime/base/error.h"
#include "runtime/kernels/cpu/kernels.h"

namespace tugline {
namespace {

constexpr int64_t kThreadsPerBlock = 256;
constexpr int64_t kVectorWidth = 4;

// NVRTC has no headers, so the narrow types are spelled out.
constexpr const char* kKernelPreamble = R"(
struct Float {
  float bits;
  __device__ static Float of(float x) { return {x}; }
  __device__ float get() const { return bits; }
};
struct BFloat16 {
  unsigned short bits;
  __device__ static BFloat16 of(float x) {
    BFloat16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  }
  __device__ float get() const { return __uint_as_float(unsigned(bits) << 16); }
};
struct Half {
  unsigned short bits;
  __device__ static Half of(float x) {
    Half y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
  }
  __device__ float get() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
template <class T> struct alignas(kWidth * sizeof(T)) Vector { T at[kWidth]; };
__device__ float cdf(float x) { return 0.5f * (1 + erff(x * 0.70710678f)); }
__device__ float gelu_tanh(float x) { return tanhf(0.79788456f * (x + 0.044715f * x * x * x)); }
__device__ float tanh_gelu_derivative(float x) {
  const float t = gelu_tanh(x);
  return 0.5f * (1 + t + x * (1 - t * t) * 0.79788456f * (1 + 0.134145f * x * x));
}
)";

std::string expression_of(cpu::Operation operation, const std::string& a, const std::string& b) {
  using enum cpu::Operation;
  switch (operation) {
    case kAdd:
      return cat(a, " + ", b);
    case kSubtract:
      return cat(a, " - ", b);
    case kMultiply:
      return cat(a, " * ", b);
    case kDivide:
      return cat(a, " / ", b);
    case kRelu:
      return cat(a, " < 0 ? 0 : ", a);
    case kReluGradient:
      return cat(b, " <= 0 ? 0 : ", a);
    case kTanh:
      return cat("tanhf(", a, ")");
    case kSigmoid:
      return cat("1 / (1 + expf(-", a, "))");
    case kGelu:
      return cat(a, " * cdf(", a, ")");
    case kGeluGradient:
      return cat(a, " * (cdf(", b, ") + ", b, " * 0.39894228f * expf(-0.5f * ", b, " * ", b, "))");
    case kTanhGelu:
      return cat("0.5f * ", a, " * (1 + gelu_tanh(", a, "))");
    case kTanhGeluGradient:
      return cat(a, " * tanh_gelu_derivative(", b, ")");
  }
  throw Error(pb::Failure::INTERNAL, "an elementwise step that this version does not know");
}

/// All that a kernel's code depends on. Values are numbered: inputs, constants, steps.
struct KernelKey {
  auto operator<=>(const KernelKey&) const = default;

  size_t input_count() const { return dtypes.size() - constants.size() - steps.size() / 3; }
  at::ScalarType dtype_of(size_t value) const { return static_cast<at::ScalarType>(dtypes[value]); }

  std::string source() const {
    const size_t first_step = input_count() + constants.size();
    std::string parameters;
    std::string loads;
    std::string body;
    std::string stores;
    for (size_t i = 0; i < input_count(); ++i) {
      parameters += cat("const Vector<", dtype_of(i), ">* in", i, ", ");
      loads += cat("const auto x", i, " = in", i, "[index];\n");
      body += cat("const float v", i, " = x", i, ".at[i].get();\n");
    }
    for (size_t i = 0; i < constants.size(); ++i)
      body += cat("const float v", input_count() + i, " = __uint_as_float(", constants[i], "u);\n");
    // Each step is rounded as the op that it replaces would round it.
    for (size_t i = 0, value = first_step; i < steps.size(); i += 3, ++value) {
      const std::string result = expression_of(static_cast<cpu::Operation>(steps[i]),
                                               cat("v", steps[i + 1]), cat("v", steps[i + 2]));
      body += cat("const float v", value, " = ", dtype_of(value), "::of(", result, ").get();\n");
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      const at::ScalarType dtype = dtype_of(outputs[i]);
      parameters += cat("Vector<", dtype, ">* out", i, ", ");
      loads += cat("Vector<", dtype, "> y", i, ";\n");
      body += cat("y", i, ".at[i] = ", dtype, "::of(v", outputs[i], ");\n");
      stores += cat("out", i, "[index] = y", i, ";\n");
    }
    return cat("constexpr int kWidth = ", width, ";", kKernelPreamble,
               "extern \"C\" __global__ void tugline_elementwise(", parameters,
               "long long count) {\n"
               "const long long index = (long long)blockIdx.x * blockDim.x + threadIdx.x;\n"
               "if (index >= count) return;\n",
               loads, "#pragma unroll\nfor (int i = 0; i < kWidth; ++i) {\n", body, "}\n", stores,
               "}\n");
  }

  c10::DeviceIndex device;
  int64_t width;
  std::vector<int64_t> dtypes;
  /// The bits of float32 numbers.
  std::vector<uint32_t> constants;
  std::vector<int64_t> steps;
  std::vector<int64_t> outputs;
};

void check_nvrtc(nvrtcResult result) {
  TUGLINE_CHECK(result == NVRTC_SUCCESS, "NVRTC has failed: ", nvrtcGetErrorString(result));
}

/// Nothing links against the driver, so that the library loads on a machine without one.
template <auto& kName, class Function, class... Arguments>
void call_driver(Arguments... arguments) {
  static Function* const function = [] {
    constexpr unsigned kDriverVersion = 12000;
    void* found = nullptr;
    C10_CUDA_CHECK(
        cudaGetDriverEntryPointByVersion(kName, &found, kDriverVersion, cudaEnableDefault));
    return reinterpret_cast<Function*>(found);
  }();
  const CUresult result = function(arguments...);
  TUGLINE_CHECK(result == CUDA_SUCCESS, kName, " has failed with code ", static_cast<int>(result));
}

constexpr const char* kLoadModule = "cuModuleLoadData";
constexpr const char* kFindKernel = "cuModuleGetFunction";
constexpr const char* kLaunchKernel = "cuLaunchKernel";

CUfunction compile_kernel(const std::string& source) {
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtcCreateProgram(&program, source.c_str(), nullptr, 0, nullptr, nullptr));
  const auto destroy = c10::make_scope_exit([&] { nvrtcDestroyProgram(&program); });
  const cudaDeviceProp& gpu = *at::cuda::getCurrentDeviceProperties();
  const std::string architecture = cat("--gpu-architecture=sm_", gpu.major, gpu.minor);
  const char* options = architecture.c_str();
  check_nvrtc(nvrtcCompileProgram(program, 1, &options));
  size_t size = 0;
  check_nvrtc(nvrtcGetCUBINSize(program, &size));
  std::string binary(size, '\0');
  check_nvrtc(nvrtcGetCUBIN(program, binary.data()));
  // The driver's calls need the context to be this thread's.
  C10_CUDA_CHECK(cudaSetDevice(c10::cuda::current_device()));
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  call_driver<kLoadModule, decltype(cuModuleLoadData)>(&module, binary.data());
  call_driver<kFindKernel, decltype(cuModuleGetFunction)>(&kernel, module, "tugline_elementwise");
  return kernel;
}

/// Kernels are never unloaded, since a graph may hold them.
CUfunction kernel_for(const KernelKey& key) {
  static std::mutex mutex;
  static auto* const kernels = new std::map<KernelKey, CUfunction>;
  const std::scoped_lock lock(mutex);
  CUfunction& kernel = (*kernels)[key];
  if (kernel == nullptr) kernel = compile_kernel(key.source());
  return kernel;
}

std::vector<at::Tensor> elementwise_on_gpu(at::TensorList inputs, at::ArrayRef<double> constants,
                                           c10::IntArrayRef steps, c10::IntArrayRef outputs,
                                           c10::IntArrayRef dtypes) {
  const at::Tensor& first = inputs.at(0);
  const c10::cuda::CUDAGuard guard(first.device());
  KernelKey key{first.device().index(), kVectorWidth, dtypes.vec(), {}, steps.vec(), outputs.vec()};
  for (const double constant : constants)
    key.constants.push_back(std::bit_cast<uint32_t>(static_cast<float>(constant)));

  std::vector<at::Tensor> tensors;
  for (const at::Tensor& input : inputs) {
    TUGLINE_CHECK(input.sizes() == first.sizes() && input.device() == first.device() &&
                      input.scalar_type() == key.dtype_of(tensors.size()),
                  "an elementwise input is a ", input.toString(), input.sizes());
    tensors.push_back(input.resolve_neg().contiguous());
  }
  for (const int64_t output : outputs)
    tensors.push_back(at::empty(first.sizes(), first.options().dtype(key.dtype_of(output))));

  std::vector<void*> addresses;
  for (const at::Tensor& tensor : tensors) {
    const auto address = reinterpret_cast<uintptr_t>(addresses.emplace_back(tensor.data_ptr()));
    if (address % (kVectorWidth * tensor.element_size()) != 0) key.width = 1;
  }
  if (first.numel() % kVectorWidth != 0) key.width = 1;
  int64_t count = first.numel() / key.width;
  std::vector<void*> arguments;
  arguments.reserve(addresses.size() + 1);
  for (void*& address : addresses) arguments.push_back(&address);
  arguments.push_back(&count);
  call_driver<kLaunchKernel, decltype(cuLaunchKernel)>(
      kernel_for(key), (count + kThreadsPerBlock - 1) / kThreadsPerBlock, 1, 1, kThreadsPerBlock, 1,
      1, 0, c10::cuda::getCurrentCUDAStream().stream(), arguments.data(), nullptr);
  return {tensors.begin() + std::ssize(inputs), tensors.end()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tugline_gpu, library) {
  library.def(
      "elementwise(Tensor[] inputs, float[] constants, int[] steps, int[] outputs, int[] dtypes) "
      "-> Tensor[]",
      torch::dispatch(c10::DispatchKey::CUDA, &elementwise_on_gpu));
}

}  // namespace tugline
