// The simulator catches each fault that it is there for, and lets the corrected code pass.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/embedding_backward.h>
#include <ATen/ops/empty.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <future>

#include "runtime/collective/nccl.h"
#include "runtime/device/device_graph.h"
#include "runtime/device/gpu.h"

namespace tugline {
namespace {

using testing::HasSubstr;

at::Tensor numbers(int64_t count) { return at::arange(count, at::kFloat); }

std::string fault_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "none";
}

class SimulatedGpu : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    const auto library =
        std::filesystem::canonical("/proc/self/exe").replace_filename("libsimulated_gpu.so");
    setenv("TUGLINE_GPU_LIBRARY", library.c_str(), 1);
  }

  at::Tensor upload(const at::Tensor& tensor) const { return gpu.upload({&tensor, 1})[0]; }

  at::Tensor on_transfer_stream(const std::function<at::Tensor()>& work) const {
    const c10::StreamGuard guard(gpu.transfer_stream());
    return work();
  }

  /// The two ranks' faults. Each has a thread and a GPU.
  static std::array<std::string, 2> on_two_ranks(
      const std::function<void(DeviceCommunicator&, c10::Device)>& work) {
    const std::string id = require_gpu(0).new_nccl_id();
    auto run = [&](int rank) {
      const Gpu own(rank);
      return fault_of([&] { work(*own.library().open_nccl(id, rank, 2, rank), own.device()); });
    };
    auto first = std::async(std::launch::async, run, 0);
    auto second = std::async(std::launch::async, run, 1);
    return {first.get(), second.get()};
  }

  Gpu gpu{1};
  std::unique_ptr<DeviceGraph> graph = gpu.library().new_graph();
};

TEST_F(SimulatedGpu, UploadsWithStridesAndAliasing) {
  const at::Tensor host = numbers(12).view({3, 4});
  const std::vector<at::Tensor> there = gpu.upload(std::vector{host.t(), host[1], at::Tensor()});
  there[1].mul_(2);
  host[1].mul_(2);
  const std::vector<at::Tensor> back = gpu.to_host(there, false);
  EXPECT_TRUE(back[0].equal(host.t()));
  EXPECT_EQ(back[0].strides(), host.t().strides());
  EXPECT_FALSE(back[2].defined());
}

TEST_F(SimulatedGpu, LandsADownloadOnlyWhenTheHostHasSeenItsEvent) {
  const Gpu::InFlight download = gpu.download(upload(numbers(4)).neg().view(at::kByte));
  EXPECT_FALSE(download.done.query());
  EXPECT_TRUE(download.bytes.view(at::kFloat).isnan().all().item<bool>());
  EXPECT_TRUE(download.done.query());
  EXPECT_TRUE(download.bytes.view(at::kFloat).equal(numbers(4).neg()));

  const at::Tensor late = upload(numbers(4)).to(at::kCPU, at::kFloat, /*non_blocking=*/true);
  EXPECT_FALSE(late.equal(numbers(4)));
  gpu.wait(false);
  EXPECT_TRUE(late.equal(numbers(4)));
}

TEST_F(SimulatedGpu, ComputesTheBitsThatTheCpuDoes) {
  auto compute = [](const at::Generator& generator) {
    at::Generator(generator).set_current_seed(5);
    const c10::Device device = generator.device();
    const at::Tensor images = at::empty({2, 3, 6, 6}, device).normal_(0, 1, generator);
    const at::Tensor rows = at::conv2d(images, images.narrow(2, 0, 3)).softmax(1).view({4, 4});
    const at::Tensor ids = at::arange(4, at::dtype(at::kLong).device(device)).remainder(3);
    return at::embedding_backward(rows, ids, 5, -1, false, /*sparse=*/true).to_dense().cpu();
  };
  const auto& hooks = at::globalContext().getAcceleratorHooksInterface(gpu.device().type());
  EXPECT_TRUE(compute(hooks.getNewGenerator(1)).equal(compute(at::detail::createCPUGenerator())));
}

TEST_F(SimulatedGpu, KeepsTheHostOutOfItsMemory) {
  const at::Tensor values = upload(numbers(4));
  EXPECT_DEATH(*static_cast<volatile float*>(values.data_ptr()) = 1, "");
}

TEST_F(SimulatedGpu, RefusesMixedDevices) {
  const at::Tensor values = upload(numbers(4));
  EXPECT_THAT(fault_of([&] { values.add(numbers(4)); }), HasSubstr("'other' is on cpu"));
  EXPECT_THAT(fault_of([&] { values.add(values.to(device_of(2))); }), HasSubstr("same device"));
  EXPECT_THAT(fault_of([&] { values.normal_(0, 1, at::detail::createCPUGenerator()); }),
              HasSubstr("a generator of cpu"));
  EXPECT_THAT(fault_of([&] { numbers(1)[0].addmv(values.diag(), values); }), HasSubstr("on cpu"));
  EXPECT_TRUE(values.add(numbers(4)[2]).cpu().equal(numbers(4).add(2)));
}

TEST_F(SimulatedGpu, RefusesAnOpThatOnlyTheCpuHas) {
  if (!c10::impl::hasDeviceGuardImpl(at::kCUDA))
    GTEST_SKIP() << "this torch does not know CUDA's kernels";
  const at::Tensor heads = upload(numbers(8).view({1, 1, 2, 4}));
  EXPECT_THAT(
      fault_of([&] { at::_scaled_dot_product_flash_attention_for_cpu(heads, heads, heads); }),
      HasSubstr("has no kernel for CUDA"));
}

TEST_F(SimulatedGpu, CatchesAMissingEvent) {
  const at::Tensor values = upload(numbers(4)).neg();
  auto read = [&] { on_transfer_stream([&] { return values.neg(); }); };
  auto write = [&] { values.neg_(); };
  EXPECT_THAT(fault_of(read), HasSubstr("a race: aten::neg reads"));
  gpu.order(gpu.compute_stream(), gpu.transfer_stream());
  read();
  EXPECT_THAT(fault_of(write), HasSubstr("a race: aten::neg_ writes"));
  gpu.order(gpu.transfer_stream(), gpu.compute_stream());
  write();
}

TEST_F(SimulatedGpu, CatchesAMissingRecordStream) {
  auto lend_and_free = [&](bool is_recorded) {
    const at::Tensor values = upload(numbers(4)).neg();
    if (is_recorded) values.record_stream(gpu.transfer_stream());
    gpu.order(gpu.compute_stream(), gpu.transfer_stream());
    on_transfer_stream([&] { return values.neg(); });
  };
  EXPECT_DEATH(lend_and_free(false), "record_stream or an event is missing");
  lend_and_free(true);
}

TEST_F(SimulatedGpu, CatchesPinnedMemoryThatChangesUnderACopy) {
  auto overwrite_early = [&] {
    const at::Tensor pinned = gpu.pinned_bytes(8).zero_();
    pinned.to(gpu.device(), at::kByte, /*non_blocking=*/true);
    pinned.fill_(1);
    gpu.wait(false);
  };
  EXPECT_DEATH(overwrite_early(), "the host has changed pinned memory");
}

TEST_F(SimulatedGpu, ReplaysAGraphOnTheAddressesThatItRecorded) {
  at::Tensor input = upload(numbers(4)).clone();
  const at::Tensor total = upload(numbers(4));
  graph->begin(nullptr);
  const at::Tensor output = input.mul(2).add(1);
  total.add_(output);
  graph->end();
  EXPECT_TRUE(output.isnan().all().item<bool>());
  EXPECT_TRUE(total.cpu().equal(numbers(4)));

  graph->replay(0);
  input.fill_(3);
  graph->replay(0);
  EXPECT_TRUE(output.cpu().equal(numbers(4).fill_(7)));
  EXPECT_TRUE(total.cpu().equal(numbers(4).mul(3).add(8)));
  input.reset();
  EXPECT_THAT(fault_of([&] { graph->replay(0); }), HasSubstr("memory that has been freed"));
}

TEST_F(SimulatedGpu, RefusesToRecordWhatNeedsTheHost) {
  const at::Tensor values = upload(numbers(4));
  const std::array<std::function<void()>, 4> calls{[&] { values[0].item(); }, [&] { values.cpu(); },
                                                   [&] { values.nonzero(); },
                                                   [&] { values.uniform_(); }};
  for (const auto& call : calls) {
    graph = gpu.library().new_graph();
    graph->begin(nullptr);
    EXPECT_THAT(fault_of(call), HasSubstr("cannot be recorded"));
    EXPECT_THAT(fault_of([&] { graph->end(); }), HasSubstr("cannot be recorded"));
  }
  const c10::StreamGuard guard(c10::Stream(c10::Stream::DEFAULT, gpu.device()));
  EXPECT_THAT(fault_of([&] { gpu.library().new_graph()->begin(nullptr); }),
              HasSubstr("default stream"));
}

TEST_F(SimulatedGpu, NcclMovesAndSums) {
  const auto faults = on_two_ranks([](DeviceCommunicator& group, c10::Device device) {
    const int rank = group.rank();
    const at::Tensor values = numbers(3).add(3 * rank).to(device);
    EXPECT_TRUE(group.all_gather(values).cpu().equal(numbers(6).view({2, 3})));
    EXPECT_TRUE(
        group.all_to_all(values, {3 - 2 * rank, int64_t{2} * rank}, {3 - 3 * rank, 1 + rank})
            .cpu()
            .equal(numbers(6).split_with_sizes({4, 2})[rank]));
    group.all_reduce(values);
    EXPECT_TRUE(values.cpu().equal(numbers(3).mul(2).add(3)));
    group.broadcast(values.fill_(rank), 1);
    EXPECT_EQ(values.sum().item<float>(), 3);
    // More than a socket holds.
    const at::Tensor large = numbers(200'000).mul(1 - rank).to(device);
    rank == 0 ? group.send(large, 1) : group.receive(large, 0);
    EXPECT_TRUE(large.cpu().equal(numbers(200'000)));
    group.close();
  });
  EXPECT_THAT(faults, testing::Each("none"));
}

TEST_F(SimulatedGpu, NcclRefusesCallsThatDoNotMeet) {
  auto both_send = [](DeviceCommunicator& group, c10::Device device) {
    group.send(numbers(3).to(device), 1 - group.rank());
  };
  auto sizes_differ = [](DeviceCommunicator& group, c10::Device device) {
    group.all_reduce(numbers(3 + group.rank()).to(device));
  };
  EXPECT_THAT(on_two_ranks(both_send), testing::Each(HasSubstr("would hang or garble")));
  EXPECT_THAT(on_two_ranks(sizes_differ), testing::Each(HasSubstr("would hang or garble")));
}

TEST_F(SimulatedGpu, NcclWantsAGpuForEachRankAndCanBeInterrupted) {
  const std::string id = gpu.library().new_nccl_id();
  const auto group = gpu.library().open_nccl(id, 0, 2, 1);
  EXPECT_THAT(fault_of([&] { gpu.library().open_nccl(id, 1, 2, 1); }), HasSubstr("two ranks"));
  EXPECT_THAT(fault_of([&] { group->send(numbers(3), 1); }), HasSubstr("a tensor on cpu"));
  const auto interrupter = std::async(std::launch::async, [&] { group->interrupt(); });
  EXPECT_THAT(fault_of([&] { group->send(upload(numbers(3)), 1); }), HasSubstr("interrupted"));
}

}  // namespace
}  // namespace tugline
