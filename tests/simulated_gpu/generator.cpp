#include "tests/simulated_gpu/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/hash.h>

#include <map>

#include "tests/simulated_gpu/streams.h"

namespace tugline::simulated {
namespace {

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  DeviceGenerator(c10::Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  const at::Generator& host() const { return host_; }

  void set_current_seed(uint64_t seed) override { host_.set_current_seed(seed_ = seed); }
  uint64_t current_seed() const override { return seed_; }
  uint64_t seed() override { return host_.seed(); }
  /// The CPU's generator cannot skip ahead, so each offset has a sequence of its own.
  void set_offset(uint64_t offset) override {
    host_.set_current_seed(c10::twang_mix64(seed_ + offset));
  }
  uint64_t get_offset() const override { return host_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host_.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  GeneratorImpl* clone_impl() const override { return new DeviceGenerator(device_, host_.clone()); }

  at::Generator host_;
  uint64_t seed_ = 0;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<DeviceGenerator>(current_queue(device).stream.device(),
                                             at::detail::createCPUGenerator());
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  static auto* const generators = new std::map<c10::DeviceIndex, at::Generator>;
  const auto lock = lock_gpus();
  at::Generator& generator = (*generators)[current_queue(device).stream.device_index()];
  if (!generator.defined()) generator = new_generator(device);
  return generator;
}

at::Generator host_generator_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kType, "simulated GPU: a kernel got a generator of ",
              generator.device());
  return generator.get<DeviceGenerator>()->host();
}

}  // namespace tugline::simulated
