// What is said when a GPU cannot be had, and the parts around NCCL that need none.

#include "runtime/collective/nccl.h"
#include "runtime/collective/rings.h"
#include "runtime/collective/thread_group.h"
#include "runtime/device/survey.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/tensor_meta.h"
#include "tests/cpp/task_graphs.h"

namespace tugline {
namespace {

using testing::HasSubstr;

TEST(GpuSurvey, NamesTheFirstThingThatIsMissing) {
  GpuSurvey survey;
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

TEST(NcclId, CrossesAsALabelledTensor) {
  std::string id(kNcclIdBytes, '\0');
  for (size_t i = 0; i < id.size(); ++i) id[i] = static_cast<char>(2 * i);
  const BundleWriter writer(*nccl_id_bundle(id));
  alignas(kPayloadAlignment) std::array<std::byte, 2 * kNcclIdBytes> payload{};
  writer.write_payload(payload.data());
  const BundlePtr arrived = read_bundle(writer.header(), payload, nullptr);
  EXPECT_EQ(nccl_id_of(*arrived), id);
  arrived->labels[0].set_is_nccl_id(false);
  EXPECT_THAT(refusal_of([&] { nccl_id_of(*arrived); }), HasSubstr("labelled as an NCCL id"));
}

TEST(Rings, FindsEachByItsIdAndInterruptsAllEvenLateOnes) {
  Rings rings;
  Communicator& early = rings.add(7, join_thread_group("early", 0, 2));
  EXPECT_EQ(&rings.at(7), &early);
  EXPECT_THAT(refusal_of([&] { rings.at(8); }), HasSubstr("no ring with the id 8"));
  EXPECT_THAT(refusal_of([&] { rings.add(7, join_thread_group("twin", 0, 1)); }),
              HasSubstr("ring 7 has a communicator already"));
  rings.interrupt();
  Communicator& late = rings.add(8, join_thread_group("late", 0, 2));
  const at::Tensor values = nccl_id_bundle(std::string(kNcclIdBytes, 'a'))->tensors[0];
  EXPECT_ANY_THROW(early.all_reduce(values));
  EXPECT_ANY_THROW(late.all_reduce(values));
}

}  // namespace
}  // namespace tugline
