#include "runtime/exec/executor.h"

#include <ATen/ops/ones.h>
#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "runtime/tensor/buffer_pool.h"
#include "tests/cpp/program_builder.h"

namespace tugline {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class ExecutorTest : public testing::Test, protected ProgramBuilder {
 protected:
  std::vector<at::Tensor> run(const at::Tensor& feed) {
    Executor executor(on_one_rank(), state_);
    std::span<const at::Tensor> feeds(&feed, 1);
    executor.open(frame_, feeds);
    RandomStream random;
    executor.run(0, frame_, random, stop_);
    std::vector<at::Tensor> fetched;
    executor.fetch(frame_, fetched);
    return fetched;
  }

  State state_;
  Frame frame_;
  std::atomic<bool> stop_ = false;
};

TEST_F(ExecutorTest, FreesEachValueAfterItsLastUse) {
  constexpr int64_t kElements = 1 << 21;
  pb::Value value = variable(pb::Variable::FEED, {kElements});
  for (int i = 0; i < 10; ++i)
    value = op("aten::mul.Tensor", {value, integer_value(2)}, {kElements});
  program.add_fetches(value.variable());
  const at::Tensor feed = at::ones({kElements});

  const BufferPool pool;
  const size_t resident_before = Arena::shared().resident_bytes();
  EXPECT_EQ(run(feed).at(0)[0].item<float>(), 1024);
  // Ten results took turns in two buffers.
  EXPECT_EQ((Arena::shared().resident_bytes() - resident_before) / feed.nbytes(), 2);
  EXPECT_EQ(std::ranges::count_if(frame_, &at::Tensor::defined), 1);
}

TEST_F(ExecutorTest, AKernelErrorNamesTheOpItsModuleAndItsLine) {
  const pb::Value x = variable(pb::Variable::FEED, {2, 3});
  pb::Op& product = call("aten::mm", {x, x});
  product.set_module("head");
  product.set_source("net.py:7");
  EXPECT_THAT(
      [&] {
        run(at::ones({2, 3}));
      },
      ThrowsMessage<Error>(AllOf(HasSubstr("aten::mm in module 'head' (net.py:7)"),
                                 HasSubstr("cannot be multiplied"))));
}

TEST_F(ExecutorTest, AnUnknownOperatorIsRefusedBeforeAnythingRuns) {
  call("acme::frobnicate", {});
  EXPECT_THAT([&] { const Executor executor(on_one_rank(), state_); },
              ThrowsMessage<Error>(HasSubstr("acme::frobnicate")));
}

TEST_F(ExecutorTest, RunsNoFurtherOpOnceStopped) {
  state_["sum"] = at::ones({1});
  add_to(variable(pb::Variable::STATE, {1}, "sum"), variable(pb::Variable::FEED, {1}));
  run(at::ones({1}));
  stop_ = true;
  EXPECT_THROW(run(at::ones({1})), Error);
  EXPECT_EQ(state_["sum"].item<float>(), 2);
}

}  // namespace
}  // namespace tugline
