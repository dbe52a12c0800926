// The errors when a GPU cannot be used, and the parts around NCCL that need no GPU.

#include <ATen/ops/zeros.h>

#include "runtime/collective/communicator_registry.h"
#include "runtime/collective/thread_group.h"
#include "runtime/device/probe.h"
#include "tests/cpp/task_graphs.h"

namespace tugline {
namespace {

using testing::HasSubstr;

TEST(GpuProbe, NamesTheFirstThingThatIsMissing) {
  GpuProbe survey;
  auto obstacle = [&](int index) { return survey.obstacle(index).value_or("none"); };
  EXPECT_THAT(obstacle(0), HasSubstr("this torch was built without CUDA"));
  survey.torch_cuda = "libtorch_cuda.so";
  EXPECT_THAT(obstacle(0), HasSubstr("tugline was built without CUDA"));
  survey.built_for = 13;
  EXPECT_THAT(obstacle(0), HasSubstr("no NVIDIA driver"));
  survey.driver_version = 12080;
  EXPECT_THAT(obstacle(0), HasSubstr("too old: it runs CUDA up to 12.8"));
  survey.driver_version = 13000;
  survey.capabilities = {75, 80};
  EXPECT_THAT(obstacle(0), HasSubstr("compute capability is 7.5"));
  EXPECT_EQ(obstacle(1), "none");
  EXPECT_THAT(obstacle(2), HasSubstr("no such device: the driver shows 2"));
  EXPECT_THAT(obstacle(-1), HasSubstr("no such device"));
}

TEST(CommunicatorRegistry, FindsEachByItsIdAndInterruptsAllEvenLateOnes) {
  CommunicatorRegistry rings;
  Communicator& early = rings.add(7, join_thread_group("early", 0, 2));
  EXPECT_EQ(&rings.at(7), &early);
  EXPECT_THAT(refusal_of([&] { rings.at(8); }), HasSubstr("no ring with the id 8"));
  EXPECT_THAT(refusal_of([&] { rings.add(7, join_thread_group("duplicate", 0, 1)); }),
              HasSubstr("ring 7 has a communicator already"));
  rings.interrupt();
  Communicator& late = rings.add(8, join_thread_group("late", 0, 2));
  const at::Tensor values = at::zeros({8});
  EXPECT_ANY_THROW(early.all_reduce(values));
  EXPECT_ANY_THROW(late.all_reduce(values));
}

}  // namespace
}  // namespace tugline
