#include "runtime/compiler/passes/rewrites.h"

#include <gmock/gmock.h>

#include "runtime/compiler/passes/fast_passes.h"
#include "tests/cpp/program_builder.h"

// These say where each rewrite applies. tests/python compares its results with plain PyTorch's.
namespace tugline {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;

class Rewrites : public testing::Test, protected ProgramBuilder {
 protected:
  pb::Value product(int64_t rows, int64_t inner, int64_t columns) {
    const pb::Value left = variable(pb::Variable::FEED, {rows, inner});
    return op("aten::mm", {left, variable(pb::Variable::FEED, {inner, columns})}, {rows, columns});
  }

  void convolve(int64_t channels, int64_t side) {
    const Sizes images{4, channels, side, side};
    const pb::Value one = integers_value({1});
    op("aten::convolution",
       {variable(pb::Variable::FEED, images),
        variable(pb::Variable::STATE, {channels, channels, 3, 3}),
        {},
        one,
        one,
        one,
        boolean_value(false),
        integers_value({0}),
        integer_value(1)},
       images);
  }
};

TEST_F(Rewrites, PruneKeepsWhatIsFetchedWrittenOrChecked) {
  const pb::Value x = variable(pb::Variable::FEED, {4});
  op("aten::cos", {op("aten::exp", {x}, {4})}, {4});
  program.add_fetches(op("aten::sin", {op("aten::detach", {x}, {4})}, {4}).variable());
  add_to(variable(pb::Variable::STATE, {4}), x);
  call("aten::_assert_async", {x});
  prune(program);
  EXPECT_THAT(types_of(program.ops()),
              ElementsAre("aten::sin", "aten::add_.Tensor", "aten::_assert_async"));
}

TEST_F(Rewrites, AProductIsFusedIntoItsGradientUnlessSomethingElseReadsIt) {
  const pb::Value gradient = variable(pb::Variable::GRADIENT, {8, 4});
  add_to(gradient, op("aten::t", {product(4, 2, 8)}, {8, 4}));
  const pb::Value shared = product(8, 2, 4);
  add_to(gradient, shared);
  program.add_fetches(shared.variable());
  fuse_accumulation(program);
  EXPECT_THAT(types_of(program.ops()),
              ElementsAre("tugline::add_product_", "aten::mm", "aten::add_.Tensor"));
  EXPECT_TRUE(program.ops(0).arguments(3).boolean());
}

TEST_F(Rewrites, ProductsGetTheChosenKernel) {
  product(128, 256, 1024);
  pb::RankProgram part = on_one_rank();
  choose_matmul(part, MatmulKernel::kBlas);
  EXPECT_THAT(types_of(part.bodies(0).ops()), ElementsAre("aten::mm"));
  choose_matmul(part, MatmulKernel::kOwn);
  EXPECT_THAT(types_of(part.bodies(0).ops()), ElementsAre(kProductOp));
  EXPECT_EQ(part.bodies(0).ops(0).arguments(ProductArgument::kKernel).integer(),
            static_cast<int>(MatmulKernel::kOwn));
}

TEST_F(Rewrites, AGradientThatOneOpMustWriteAtOnceIsNotDeferredAtAll) {
  const pb::Value x = variable(pb::Variable::FEED, {4});
  const pb::Value y = variable(pb::Variable::FEED, {4});
  const pb::Value gradient = variable(pb::Variable::GRADIENT, {4});
  add_to(gradient, y);
  add_to(y, x);
  add_to(gradient, x);
  pb::Body backward = on_one_rank().bodies(0);
  EXPECT_THAT(take_weight_gradients(backward, program.variables(), {}, {}), testing::IsEmpty());
}

TEST_F(Rewrites, OnlyAConvolutionWithFewPixelsBecomesAProduct) {
  convolve(512, 2);
  convolve_by_product(program);
  EXPECT_THAT(types_of(program.ops()), Not(Contains("aten::convolution")));
  convolve(64, 56);
  convolve_by_product(program);
  EXPECT_THAT(types_of(program.ops()), Contains("aten::convolution"));
}

TEST_F(Rewrites, AWeightsGradientIsDeferredUnlessWhatItReadsIsThenOverwritten) {
  const pb::Value x = variable(pb::Variable::FEED, {4});
  const pb::Value y = variable(pb::Variable::FEED, {4});
  add_to(variable(pb::Variable::GRADIENT, {4}), op("aten::sin", {x}, {4}));
  add_to(variable(pb::Variable::GRADIENT, {4}), op("aten::cos", {y}, {4}));
  add_to(y, x);
  const pb::Value sent = op("aten::exp", {y}, {4});
  pb::Body backward = on_one_rank().bodies(0);
  backward.add_sends()->add_variables(sent.variable());
  EXPECT_THAT(types_of(take_weight_gradients(backward, program.variables(), {}, {})),
              ElementsAre("aten::sin", "aten::add_.Tensor", "aten::add_.Tensor"));
  EXPECT_THAT(types_of(backward.ops()), ElementsAre("aten::cos", "aten::add_.Tensor", "aten::exp"));
}

}  // namespace
}  // namespace tugline
