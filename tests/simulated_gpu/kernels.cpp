#include "tests/simulated_gpu/kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>

#include <filesystem>

#include "tests/simulated_gpu/counters.h"
#include "tests/simulated_gpu/generator.h"
#include "tests/simulated_gpu/graph.h"
#include "tests/simulated_gpu/host_views.h"
#include "tests/simulated_gpu/nccl.h"

namespace tugline::simulated {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

bool is_one_of(const c10::OperatorHandle& op, std::initializer_list<std::string_view> names) {
  const std::string_view name = op.operator_name().name;
  return name.starts_with("aten::") && std::ranges::count(names, name.substr(6)) > 0;
}

/// Whether the CPU's kernel takes tensors of any device, because it dereferences no pointer itself.
bool serves_any_device(const c10::OperatorHandle& op, bool is_sparse) {
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  if (alias != nullptr && !alias->isWrite() && op.operator_name().name.starts_with("aten::"))
    return true;
  if (!is_sparse) return is_one_of(op, {"is_set_to"});
  return is_one_of(
      op, {"_coalesced_", "_dimI", "_dimV", "_nnz", "_sparse_coo_tensor_with_dims",
           "_sparse_coo_tensor_with_dims_and_tensors", "clone", "copy_", "copy_sparse_to_sparse_",
           "dense_dim", "empty", "empty_like", "is_coalesced", "resize_as_sparse_", "sparse_dim",
           "sparse_resize_", "sparse_resize_and_clear_", "zero_"});
}

bool is_indexing(const c10::OperatorHandle& op) {
  return is_one_of(op, {"index", "_index_put_impl_"});
}

void check_kernel_exists(const c10::OperatorHandle& op, bool is_sparse) {
  auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const bool is_composite = has(DispatchKey::CompositeExplicitAutograd) ||
                            has(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
                            has(DispatchKey::CompositeImplicitAutograd);
  const std::string& name = op.operator_name().name;
  const bool is_trusted =
      name.starts_with("tugline_gpu::") || (name.starts_with("aten::") && !knows_cuda_kernels());
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_composite || is_trusted || has(is_sparse ? DispatchKey::SparseCUDA : DispatchKey::CUDA),
      "simulated GPU: ", op.operator_name(), " has no kernel for CUDA");
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_composite || has(is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU),
      "simulated GPU: ", op.operator_name(), " has no CPU kernel to run in place of CUDA's");
}

bool writes_argument(const c10::OperatorHandle& op, size_t index) {
  const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
  return alias != nullptr && (alias->isWrite() || std::ranges::any_of(alias->containedTypes(),
                                                                      &c10::AliasInfo::isWrite));
}

/// Whether CUDA's kernel takes a CPU tensor of no dimension as a number.
bool takes_host_scalars(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::pointwise) || !op.operator_name().name.starts_with("aten::") ||
         is_one_of(op, {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_index_put_impl_", "eq_",
                        "fill_", "floor_divide", "floor_divide_", "ge_", "gt_", "index_fill_",
                        "le_", "lt_", "masked_fill_", "mse_loss", "ne_", "where"});
}

c10::Device common_device(const c10::OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> common;
  auto meet = [&](c10::Device device, size_t index) {
    TORCH_CHECK(device.type() == kType && common.value_or(device) == device,
                "simulated GPU: expected all tensors of ", op.operator_name(),
                " to be on the same device, and '", op.schema().arguments()[index].name(),
                "' is on ", device);
    common = device;
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    if (argument.isStorage()) meet(argument.toStorage().device(), i);
    if (argument.isDevice()) meet(current_queue(argument.toDevice().index()).stream.device(), i);
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      const bool may_be_on_host =
          argument.isList()
              ? is_indexing(op)
              : tensor.dim() == 0 && !writes_argument(op, i) && takes_host_scalars(op);
      if (!tensor.is_cpu() || !may_be_on_host) meet(tensor.device(), i);
    });
  }
  TORCH_CHECK(common, "simulated GPU: ", op.operator_name(), " got no tensor of the device");
  return *common;
}

std::optional<c10::Device> first_device(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && is_on_gpu(argument.toTensor())) return argument.toTensor().device();
    if (argument.isDevice() && argument.toDevice().type() == kType) return argument.toDevice();
  }
  return std::nullopt;
}

/// Whether CUDA's kernel makes the host wait, mostly to learn a value or a size.
bool waits_for_device(const c10::OperatorHandle& op, const Stack& arguments, bool is_sparse) {
  if (is_sparse) return !arguments[0].isTensor() || arguments[0].toTensor().is_sparse();
  if (is_indexing(op)) {
    bool has_mask = false;
    bool has_host_index = false;
    for_each_tensor(arguments[1], [&](const at::Tensor& index) {
      has_mask |= index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
      has_host_index |= index.is_cpu();
    });
    return has_mask || has_host_index;
  }
  if (is_one_of(op, {"repeat_interleave"})) return arguments[1].isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

std::vector<Touch> touches_of(const c10::OperatorHandle& op, const Stack& arguments,
                              const Stack& results) {
  std::vector<Touch> touches;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (is_on_gpu(tensor)) add_touch(touches, tensor, writes_argument(op, i));
    });
  }
  for (const c10::IValue& result : results)
    for_each_tensor(result, [&](const at::Tensor& tensor) { add_touch(touches, tensor, true); });
  return touches;
}

Stack call_cpu(const c10::OperatorHandle& op, DispatchKey key, Stack stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(c10::DispatchKeySet(key), &stack);
  return stack;
}

/// A random op that is given no generator draws from the device's default one.
Stack call_random(const c10::OperatorHandle& op, DispatchKey key, Stack stack,
                  const at::Generator& by_default) {
  at::Generator devices = host_generator_of(by_default);
  if (const auto slot = op.schema().argumentIndexWithName("generator")) {
    if (stack[*slot].isNone()) stack[*slot] = devices;
    return call_cpu(op, key, std::move(stack));
  }
  static std::mutex borrowing;
  const std::scoped_lock lock(borrowing);
  at::Generator hosts = at::detail::getDefaultCPUGenerator();
  auto swap_states = [&] {
    const at::Tensor state = hosts.get_state();
    hosts.set_state(devices.get_state());
    devices.set_state(state);
  };
  swap_states();
  const auto swap_back = c10::make_scope_exit(swap_states);
  return call_cpu(op, key, std::move(stack));
}

/// Returns results of the right sizes without reading device memory. Zeros are good indices, and
/// ones are good divisors.
Stack rehearse(const c10::OperatorHandle& op, DispatchKey key, const Stack& arguments) {
  auto attempt = [&](int filler) {
    HostViews scratch(filler);
    return scratch.to_device(call_cpu(op, key, scratch.to_host(arguments)));
  };
  try {
    return attempt(0);
  } catch (const std::exception&) {
    return attempt(1);
  }
}

std::vector<c10::Storage> storages_in(const Stack& values) {
  std::vector<c10::Storage> storages;
  for (const c10::IValue& value : values)
    for_each_tensor(value, [&](const at::Tensor& tensor) { storages.push_back(tensor.storage()); });
  return storages;
}

Stack record_call(StreamQueue& queue, const c10::OperatorHandle& op, DispatchKey key,
                  const Stack& arguments) {
  Recording* const recording = queue.recording;
  const std::optional<uint64_t> offset = std::exchange(recording->offset, std::nullopt);
  if (op.hasTag(at::Tag::nondeterministic_seeded) && !offset)
    refuse_while_recording(op.operator_name().name + ", which is random and has no offset,");
  Stack results = rehearse(op, key, arguments);
  HostViews views;
  auto run = [op, key, recording, offset, inputs = views.to_host(arguments),
              targets = storages_in(views.to_host(results))] {
    if (offset) {
      recording->generator.set_current_seed(recording->seed);
      recording->generator.set_offset(*offset);
    }
    const std::vector<c10::Storage> made = storages_in(
        offset ? call_random(op, key, inputs, recording->generator) : call_cpu(op, key, inputs));
    for (size_t i = 0; i < targets.size(); ++i) {
      TORCH_CHECK(made.at(i).nbytes() == targets[i].nbytes(), "simulated GPU: a result of ",
                  op.operator_name(), " has another size than when it was recorded");
      if (made[i].data() != targets[i].data() && made[i].nbytes() > 0)
        std::memcpy(targets[i].mutable_data(), made[i].data(), made[i].nbytes());
    }
  };
  launch(queue, {op.operator_name().name, touches_of(op, arguments, results), std::move(run)});
  return results;
}

Stack run_call(const c10::OperatorHandle& op, bool is_sparse, const Stack& arguments) {
  const DispatchKey key = is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU;
  const std::string& name = op.operator_name().name;
  const c10::DeviceGuard on_device(common_device(op, arguments));
  StreamQueue& queue = current_queue(-1);
  HostViews views;
  if (is_one_of(op, {"resize_", "set_"}))
    return views.to_device(call_cpu(op, key, views.to_host(arguments)));

  const bool is_random = op.hasTag(at::Tag::nondeterministic_seeded);
  const bool waits = waits_for_device(op, arguments, is_sparse);
  if (waits) refuse_while_recording(name + ", which waits for the device,");
  if (queue.recording != nullptr) return record_call(queue, op, key, arguments);

  enqueue(queue, name, touches_of(op, arguments, {}));
  Stack results = views.to_device(
      is_random ? call_random(op, key, views.to_host(arguments), default_generator(-1))
                : call_cpu(op, key, views.to_host(arguments)));
  count(kKernels);
  if (is_beside_a_reduction(queue)) count(kKernelsBesideReductions);
  if (waits) wait_for(queue, name);
  // Only now do they have their memory.
  std::vector<Touch> outputs;
  for (const c10::IValue& result : results)
    for_each_tensor(result, [&](const at::Tensor& tensor) { add_touch(outputs, tensor, true); });
  if (!outputs.empty()) enqueue(queue, name, outputs);
  return results;
}

}  // namespace

bool knows_cuda_kernels() {
  static const bool is_loaded = [] {
    Dl_info c10{};
    dladdr(reinterpret_cast<void*>(&c10::GetAllocator), &c10);
    const auto path = std::filesystem::path(c10.dli_fname).replace_filename("libtorch_cuda.so");
    return dlopen(path.c_str(), RTLD_LAZY) != nullptr;
  }();
  return is_loaded;
}

void run_on_device(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const bool is_sparse = keys.has(DispatchKey::Sparse);
  check_kernel_exists(op, is_sparse);
  if (serves_any_device(op, is_sparse)) {
    const c10::OptionalDeviceGuard on_device(
        first_device(torch::jit::last(*stack, op.schema().arguments().size())));
    op.redispatchBoxed(c10::DispatchKeySet(is_sparse ? DispatchKey::SparseCPU : DispatchKey::CPU),
                       stack);
    return;
  }
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  for (c10::IValue& result : run_call(op, is_sparse, arguments))
    stack->push_back(std::move(result));
}

}  // namespace tugline::simulated
