// A GPU for tests, as libtorch's PrivateUse1 device. It computes with the CPU's kernels, and
// refuses what CUDA would refuse or could get wrong.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "runtime/device/gpu_library.h"
#include "tests/simulated_gpu/generator.h"
#include "tests/simulated_gpu/graph.h"
#include "tests/simulated_gpu/kernels.h"
#include "tests/simulated_gpu/nccl.h"

namespace tugline::simulated {
namespace {

using c10::DispatchKey;

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override {
    const std::shared_ptr<Block> block = block_at(data);
    return block && block->home == nullptr;
  }
  at::Device getDeviceFromPtr(void* data) const override {
    const std::shared_ptr<Block> block = block_at(data);
    TORCH_CHECK(block && block->home, "simulated GPU: ", data, " is no address of a device");
    return block->home->stream.device();
  }
};

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_generic(sizes, device_allocator(),
                                   c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                         std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on_device(device);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(),
                                           c10::DispatchKeySet(DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  const auto lock = lock_gpus();
  const std::shared_ptr<Block> block = block_owned_by(tensor);
  StreamQueue* queue = &queue_of(stream);
  if (block && std::ranges::count(block->recorded, queue) == 0) block->recorded.push_back(queue);
}

torch::CppFunction cpu_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<run_on_device>();
}

/// Registrations last as long as their library does.
torch::Library& lasting_library(const char* name_space, DispatchKey key) {
  static auto* const libraries = new std::list<torch::Library>;
  return libraries->emplace_back(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

/// A composite kernel goes before the fallback, and computes in another way than the CPU's own.
void outrank_composites(torch::Library& aten, DispatchKey key, DispatchKey cpu) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    auto has = [&](DispatchKey wanted) { return op->hasKernelForDispatchKey(wanted); };
    const bool is_composite = has(DispatchKey::CompositeExplicitAutograd) ||
                              has(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
                              has(DispatchKey::CompositeImplicitAutograd);
    // Where CUDA's kernels are unknown, these registrations tell the runtime what can run.
    if (has(cpu) && !has(key) && (is_composite || !knows_cuda_kernels()))
      aten.impl(c10::toString(name).c_str(), cpu_kernel());
  }
}

void register_device() {
  knows_cuda_kernels();
  register_streams();
  c10::SetAllocator(kType, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);

  torch::Library& aten = lasting_library("aten", DispatchKey::PrivateUse1);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("copy_", copy);
  aten.impl("_to_copy", to_copy);
  aten.impl("record_stream", record_stream);
  // These choose a backend by the device.
  for (const char* name : {"convolution", "_convolution", "convolution_backward"})
    aten.impl(name, cpu_kernel());
  outrank_composites(aten, DispatchKey::PrivateUse1, DispatchKey::CPU);
  outrank_composites(lasting_library("aten", DispatchKey::SparsePrivateUse1),
                     DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU);
  for (const DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::SparsePrivateUse1})
    lasting_library("_", key).fallback(cpu_kernel());
}

}  // namespace
}  // namespace tugline::simulated

extern "C" const tugline::GpuLibrary* tugline_gpu_library() {
  using namespace tugline::simulated;
  static std::once_flag registered;
  std::call_once(registered, register_device);
  static constexpr tugline::GpuLibrary kLibrary{
      .type = kType,
      .torch_has_found_it = [] { return true; },
      .count = gpu_count,
      .identity = [](int index) { return c10::str("simulated GPU ", index); },
      .new_graph = new_graph,
      .new_nccl_id = new_nccl_id,
      .open_nccl = open_nccl};
  return &kLibrary;
}
