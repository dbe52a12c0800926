#include <dlfcn.h>

#include <climits>
#include <cstdlib>
#include <filesystem>

#include "cuda_major.h"
#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/device/probe.h"

namespace tugline {
namespace {

constexpr int kOldestCapability = 80;

// From the driver's API, whose header a build without CUDA does not have.
constexpr int kNoDevice = 100;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

/// The folder of a library that is loaded.
std::filesystem::path folder_of(const char* library) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  TUGLINE_CHECK(handle != nullptr, library, " is not loaded");
  std::string folder(PATH_MAX, '\0');
  const int status = dlinfo(handle, RTLD_DI_ORIGIN, folder.data());
  dlclose(handle);
  TUGLINE_CHECK(status == 0, library, " has no folder");
  return folder.c_str();
}

template <class... Arguments>
int call_driver(void* driver, const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  if (function == nullptr) throw Error(pb::Failure::CONFIG, "libcuda.so.1 has no ", name);
  return function(arguments...);
}

void ask_driver(void* driver, GpuProbe& survey) {
  int count = 0;
  int status = call_driver(driver, "cuDriverGetVersion", &survey.driver_version);
  if (status == 0) status = call_driver(driver, "cuInit", 0U);
  if (status == 0) status = call_driver(driver, "cuDeviceGetCount", &count);
  for (int index = 0; index < count && status == 0; ++index) {
    int device = 0;
    int major = 0;
    int minor = 0;
    status = call_driver(driver, "cuDeviceGet", &device, index);
    if (status == 0)
      status = call_driver(driver, "cuDeviceGetAttribute", &major, kCapabilityMajor, device);
    if (status == 0)
      status = call_driver(driver, "cuDeviceGetAttribute", &minor, kCapabilityMinor, device);
    survey.capabilities.push_back(10 * major + minor);
  }
  if (status == 0 || status == kNoDevice) return;
  const char* text = nullptr;
  call_driver(driver, "cuGetErrorString", status, &text);
  survey.driver_failure = cat(text != nullptr ? text : "an unknown error", ", code ", status);
}

void* load_library(const std::filesystem::path& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (handle == nullptr)
    throw Error(pb::Failure::CONFIG, library.string(), " does not load: ", dlerror());
  return handle;
}

const GpuLibrary& open_gpu_library(const std::filesystem::path& path) {
  auto* entry =
      reinterpret_cast<const GpuLibrary* (*)()>(dlsym(load_library(path), "tugline_gpu_library"));
  if (entry == nullptr || entry()->version != GpuLibrary::kVersion) {
    throw Error(pb::Failure::CONFIG, path.string(),
                " is of another version of tugline; install tugline again");
  }
  TUGLINE_CHECK(entry()->torch_has_found_it(), "torch looked for CUDA before it was loaded");
  return *entry();
}

const GpuLibrary& load_cuda_library(const GpuProbe& survey) {
  // Load torch's libraries first, so that ours binds to the copies that torch has chosen.
  load_library(survey.torch_cuda);
  for (const std::string& shared : {cat("libcudart.so.", survey.built_for), cat("libnccl.so.2")}) {
    if (dlopen(shared.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) continue;
    throw Error(pb::Failure::CONFIG, "tugline was built for a torch that loads ", shared,
                ", and this one does not; build tugline again");
  }
  return open_gpu_library(folder_of("libtugline_runtime.so") / "libtugline_cuda.so");
}

}  // namespace

GpuProbe GpuProbe::take() {
  GpuProbe survey;
  survey.built_for = TUGLINE_CUDA_MAJOR;
  if (const auto path = folder_of("libc10.so") / "libtorch_cuda.so"; exists(path))
    survey.torch_cuda = path;
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) survey.visible = visible;
  if (survey.torch_cuda.empty() || survey.built_for == 0) return survey;
  // A driver that has started cannot be unloaded.
  if (void* driver = dlopen("libcuda.so.1", RTLD_NOW)) {
    ask_driver(driver, survey);
  } else {
    survey.driver_failure = dlerror();
  }
  return survey;
}

std::optional<std::string> GpuProbe::obstacle(int index) const {
  if (torch_cuda.empty())
    return "this torch was built without CUDA; install one with it, and build tugline again";
  if (built_for == 0)
    return "tugline was built without CUDA; build it again with nvcc on PATH and TUGLINE_CUDA=ON";
  if (driver_version == 0) return cat("this machine has no NVIDIA driver (", driver_failure, ")");
  // Any driver of a major version runs all of its minor ones.
  if (driver_version / 1000 < built_for) {
    return cat("the NVIDIA driver is too old: it runs CUDA up to ", driver_version / 1000, ".",
               driver_version % 1000 / 10, ", and torch and tugline need ", built_for, ".0");
  }
  if (!driver_failure.empty()) return cat("the NVIDIA driver does not start: ", driver_failure);
  if (index < 0 || index >= std::ssize(capabilities)) {
    return cat("there is no such device: the driver shows ", capabilities.size(),
               visible ? cat(", with CUDA_VISIBLE_DEVICES='", *visible, "'") : "");
  }
  if (capabilities[index] < kOldestCapability) {
    return cat("its compute capability is ", capabilities[index] / 10, ".",
               capabilities[index] % 10, ", and tugline needs ", kOldestCapability / 10, ".",
               kOldestCapability % 10);
  }
  return std::nullopt;
}

const GpuLibrary& require_gpu(int index) {
  if (const char* other_library = std::getenv("TUGLINE_GPU_LIBRARY");
      other_library && *other_library != '\0') {
    const GpuLibrary& library = open_gpu_library(other_library);
    if (index >= 0 && index < library.count()) return library;
    throw Error(pb::Failure::CONFIG, "GPU ", index, " cannot be used: ", other_library, " has ",
                library.count());
  }
  const GpuProbe survey = GpuProbe::take();
  if (const auto obstacle = survey.obstacle(index))
    throw Error(pb::Failure::CONFIG, "GPU ", index, " cannot be used: ", *obstacle);
  static const GpuLibrary& library = load_cuda_library(survey);
  return library;
}

}  // namespace tugline
