#include "runtime/compiler/passes/passes.h"

#include <ATen/ops/rand.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <numbers>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/stage_passes.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/packed_matmul.h"
#include "tests/cpp/program_builder.h"

// These say where each pass applies. tests/python compares the results with plain PyTorch's.
namespace tugline {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Passes : public testing::Test, protected ProgramBuilder {
 protected:
  pb::Value feed(const Sizes& sizes = {4}) { return variable(pb::Variable::FEED, sizes); }
  pb::Value gradient(const Sizes& sizes) { return variable(pb::Variable::GRADIENT, sizes); }
  void fetch(const pb::Value& value) { program.add_fetches(value.variable()); }
  pb::Variable& described(const pb::Value& value) {
    return *program.mutable_variables(value.variable());
  }

  /// Makes one dimension dynamic, as a capture does.
  pb::Value dynamic(const pb::Value& value, int dim, const std::string& size = "length") {
    pb::Variable& variable = described(value);
    variable.mutable_example_strides()->Swap(variable.mutable_strides());
    for (int i = 0; i < variable.sizes_size(); ++i)
      variable.add_symbolic_sizes(i == dim ? size : cat(variable.sizes(i)));
    return value;
  }

  pb::Op& last_op() { return *program.mutable_ops()->rbegin(); }

  pb::Value weight(const std::string& name, const Sizes& sizes) {
    state[name] = at::rand(sizes);
    return variable(pb::Variable::STATE, sizes, name);
  }

  pb::Value matmul(int64_t rows, int64_t inner, int64_t columns) {
    return op("aten::mm", {feed({rows, inner}), feed({inner, columns})}, {rows, columns});
  }

  pb::Value convolve(int64_t channels, int64_t side) {
    const Sizes images{4, channels, side, side};
    const pb::Value ones = integers_value({1});
    const pb::Value filters = weight(cat("filters", channels), {channels, channels, 3, 3});
    return op("aten::convolution",
              {feed(images),
               filters,
               {},
               ones,
               ones,
               ones,
               boolean_value(false),
               integers_value({0}),
               one},
              images);
  }

  /// Runs one pass and dead-code elimination, verifies both, and returns the ops' types.
  std::vector<std::string> after(void (*pass)(Module&), c10::Device device = c10::kCPU) {
    const Pass only{"tested", PassPhase::kOptimize, [](Module&) { return true; }, pass};
    result = as_one_body(program);
    Module module(std::span(&result, 1), {.device = device}, &state);
    run_passes(std::span(&only, 1), PassPhase::kOptimize, module);
    return types_of(result.bodies(0).ops());
  }
  template <void (*RunPass)(ir::MutableGraph&)>
  std::vector<std::string> after() {
    return after(on_each_graph<RunPass>);
  }
  const pb::Op& result_op(int index) const { return result.bodies(0).ops(index); }

  /// The ops' types after the whole `kOptimize` phase.
  std::vector<std::string> optimized(const PassOptions& options) const {
    pb::Program copy = program;
    run_passes(PassPhase::kOptimize, copy, options);
    return types_of(copy.ops());
  }

  pb::Value written_out_gelu(const pb::Value& x) {
    const pb::Value scaled = op("aten::div.Tensor", {x, real_value(std::numbers::sqrt2)}, {4});
    const pb::Value gate = op("aten::add.Tensor", {op("aten::erf", {scaled}, {4}), one, one}, {4});
    return op("aten::mul.Tensor", {op("aten::mul.Tensor", {x, real_value(0.5)}, {4}), gate}, {4});
  }

  const pb::Value one = integer_value(1);
  State state;
  pb::RankProgram result;
};

TEST_F(Passes, ThePipelineNamesThePassThatBreaksAProgram) {
  fetch(op("aten::cos", {op("aten::sin", {feed()}, {4})}, {4}));
  EXPECT_THAT([&] { after([](Module& module) { module.graphs()[0].erase(0); }); },
              testing::ThrowsMessage<Error>(
                  HasSubstr("the pass tested broke the program: in aten::cos, %1 is used")));
}

TEST_F(Passes, ThePipelineDumpsAListingBeforeTheFirstPassAndAfterEach) {
  const pb::Value x = feed();
  op("aten::exp", {x}, {4});
  fetch(op("aten::sin", {x}, {4}));
  const std::filesystem::path folder = cat(testing::TempDir(), "/passes-", getpid());
  setenv("TUGLINE_DUMP_PASSES", folder.c_str(), 1);
  optimized({});
  std::map<std::string, std::string> dumps;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    dumps[name.substr(name.rfind('-') - 2)] = cat(std::ifstream(entry.path()).rdbuf());
  }
  setenv("TUGLINE_DUMP_PASSES", std::filesystem::directory_iterator(folder)->path().c_str(), 1);
  EXPECT_THAT([&] { optimized({}); }, testing::ThrowsMessage<Error>(HasSubstr("writable folder")));
  unsetenv("TUGLINE_DUMP_PASSES");
  std::filesystem::remove_all(folder);

  using testing::Pair;
  const std::string live =
      "program of 1 ops\ninput %0: float32[4]\n0 forward  %2: float32[4] = aten::sin(%0)\n";
  EXPECT_THAT(dumps, ElementsAre(Pair("00-input.txt", HasSubstr("aten::exp(%0)")),
                                 Pair("01-dead_code.txt", live),
                                 Pair("02-bypass_identities.txt", live), Pair("03-cse.txt", live)));
}

TEST_F(Passes, ThePipelineChangesRoundingOnlyUnderFastAndLifetimesOnlyWithinOneTask) {
  const pb::Value x = feed();
  fetch(op("aten::maximum", {written_out_gelu(x), written_out_gelu(x)}, {4}));
  EXPECT_EQ(optimized({.spans_tasks = true}), types_of(program.ops()));
  EXPECT_THAT(optimized({}), ElementsAre("aten::div.Tensor", "aten::erf", "aten::add.Tensor",
                                         "aten::mul.Tensor", "aten::mul.Tensor", "aten::maximum"));
  EXPECT_THAT(optimized({.fast = true, .device = c10::kCUDA}),
              ElementsAre("aten::gelu", "aten::maximum"));
}

TEST_F(Passes, DeadCodeEliminationKeepsWhatIsFetchedWrittenOrChecked) {
  const pb::Value x = feed();
  op("aten::cos", {op("aten::exp", {x}, {4})}, {4});
  fetch(op("aten::sin", {op("aten::detach", {x}, {4})}, {4}));
  add_to(variable(pb::Variable::STATE, {4}), x);
  call("aten::_assert_async", {x});
  EXPECT_THAT(after<eliminate_dead_code>(),
              ElementsAre("aten::sin", "aten::add_.Tensor", "aten::_assert_async"));
}

TEST_F(Passes, ADoubleTransposeIsBypassed) {
  fetch(op("aten::sin", {op("aten::t", {op("aten::t", {feed({2, 2})}, {2, 2})}, {2, 2})}, {2, 2}));
  for (pb::Op& each : *program.mutable_ops()) each.set_role(pb::BACKWARD);
  EXPECT_THAT(after<bypass_identities>(), ElementsAre("aten::sin"));
}

TEST_F(Passes, CseMergesNeitherRandomOpsNorARecomputation) {
  const pb::Value x = feed();
  pb::Value all;
  auto add = [&](const char* type) {
    *all.mutable_list()->add_items() = op(type, {x}, {4});
    return &last_op();
  };
  add("aten::sin");
  add("aten::sin");
  add("aten::poisson")->set_random_ordinal(1);
  add("aten::poisson")->set_random_ordinal(2);
  add("aten::sin")->set_role(pb::BACKWARD);
  fetch(op("aten::cat", {all, integer_value(0)}, {20}));
  last_op().set_role(pb::BACKWARD);
  EXPECT_THAT(after<eliminate_common_subexpressions>(),
              ElementsAre("aten::sin", "aten::poisson", "aten::poisson", "aten::sin", "aten::cat"));
}

TEST_F(Passes, AFoldedConstantReplacesItsWeight) {
  fetch(op("aten::mul.Tensor", {feed(), op("aten::exp", {weight("w", {4})}, {4})}, {4}));
  const at::Tensor expected = state["w"].exp();
  EXPECT_THAT(after(fold_constants), ElementsAre("aten::mul.Tensor"));
  ASSERT_EQ(state.size(), 1);
  EXPECT_TRUE(state.begin()->second.equal(expected));
}

TEST_F(Passes, AnErasedWeightIsNoLongerState) {
  const pb::Value erased = variable(pb::Variable::STATE, {4}, "erased");
  after(forget_erased_weights);
  EXPECT_EQ(result.variables(erased.variable()).kind(), pb::Variable::TEMPORARY);
}

TEST_F(Passes, AWriteListsTheViewsThatAreReadLater) {
  const pb::Value x = op("aten::sin", {feed()}, {4});
  const pb::Value early = op("aten::alias", {x}, {4});
  const pb::Value late = op("aten::alias", {x}, {4});
  for (const pb::Value& view : {early, late}) described(view).set_storage(x.variable());
  add_to(x, early);
  fetch(late);
  run_passes(PassPhase::kPublish, program);
  EXPECT_THAT(last_op().aliases(), ElementsAre(late.variable()));
  EXPECT_EQ(described(late).name(), "%3");
}

TEST_F(Passes, AGeluWithAnotherConstantIsLeftAlone) {
  fetch(written_out_gelu(feed()));
  EXPECT_THAT(after<recognise_gelu>(), ElementsAre("aten::gelu"));
  program.mutable_ops(0)->mutable_arguments(1)->set_real(1.4);
  EXPECT_THAT(after<recognise_gelu>(), Not(Contains("aten::gelu")));
}

TEST_F(Passes, ABatchNormIsFoldedIntoItsConvolution) {
  const pb::Value images = convolve(2, 3);
  fetch(op("aten::native_batch_norm",
           {images,
            {},
            {},
            weight("mean", {2}),
            weight("variance", {2}),
            boolean_value(false),
            real_value(0.1),
            real_value(0.5)},
           {4, 2, 3, 3}));
  last_op().add_results();
  last_op().add_results();
  const std::vector<at::Tensor> feeds{at::rand({4, 2, 3, 3})};
  auto run = [&](const pb::RankProgram& part) {
    return Executor(part, state).run_once(feeds, {}, false).at(0);
  };
  const at::Tensor expected = run(as_one_body(program));
  EXPECT_THAT(after(fold_batch_norm), ElementsAre("aten::convolution"));
  // Sums of 18 terms round in another order.
  EXPECT_TRUE(run(result).allclose(expected, 1e-5, 1e-5));
}

TEST_F(Passes, AWeightIsPackedOnlyIfThatReplacesIt) {
  const pb::Value shared = weight("shared", {256, 256});
  fetch(op("aten::mm", {feed({2, 256}), weight("own", {256, 256})}, {2, 256}));
  fetch(op("aten::mm", {feed({2, 256}), shared}, {2, 256}));
  fetch(shared);
  if (!packs_float32()) GTEST_SKIP() << "TUGLINE_MATMUL is set";
  EXPECT_THAT(after(pack_weights), ElementsAre(ir::kPackedMatmulOp, "aten::mm"));
  EXPECT_FALSE(state.contains("own"));
}

TEST_F(Passes, APackedMatmulTakesOneActivationAndASum) {
  const pb::Value packed =
      op(ir::kPackedMatmulOp,
         {feed(), feed(), integer_value(4), {}, integer_value(0), {}, {}, boolean_value(false), {}},
         {4});
  const pb::Value sum = op("aten::add.Tensor", {op("aten::relu", {packed}, {4}), feed(), one}, {4});
  fetch(op("aten::relu", {sum}, {4}));
  EXPECT_THAT(after<fuse_epilogues>(), ElementsAre(ir::kPackedMatmulOp, "aten::relu"));
}

TEST_F(Passes, OnlyAConvolutionWithFewPixelsBecomesAMatmul) {
  fetch(convolve(32, 2));
  EXPECT_THAT(after<convolution_to_matmul>(),
              ElementsAre(ir::kIm2colOp, "aten::view", "aten::t", "aten::mm", ir::kCol2imOp));
  fetch(convolve(64, 56));
  EXPECT_THAT(after<convolution_to_matmul>(), Contains("aten::convolution"));
}

TEST_F(Passes, ImagesThatMayGrowNeedManyFiltersToBecomeAMatmul) {
  for (const int64_t channels : {32, 128}) {
    fetch(dynamic(convolve(channels, 2), 3));
    dynamic(last_op().arguments(0), 3);
  }
  EXPECT_THAT(
      after<convolution_to_matmul>(),
      ElementsAre("aten::convolution", ir::kIm2colOp, "aten::view", "aten::t", "aten::mm",
                  ir::kSizeOp, "aten::add.Scalar", "aten::floor_divide.Scalar", ir::kCol2imOp));
}

TEST_F(Passes, EachTermOfASharedGradientGoesToAPartialSum) {
  add_to(gradient({2, 2}), op("aten::add.Tensor", {matmul(2, 2, 2), matmul(2, 2, 2), one}, {2, 2}));
  EXPECT_THAT(after<split_gradient_sums>(),
              ElementsAre("aten::mm", "aten::mm", "aten::add_.Tensor", "aten::add_.Tensor"));
  EXPECT_TRUE(is_partial_sum(result.variables(result_op(2).writes(0))));
}

TEST_F(Passes, AMatmulIsFusedIntoItsGradientUnlessSomethingElseReadsIt) {
  const pb::Value sum = gradient({8, 4});
  add_to(sum, op("aten::t", {matmul(4, 2, 8)}, {8, 4}));
  const pb::Value shared = matmul(8, 2, 4);
  add_to(sum, shared);
  fetch(shared);
  EXPECT_THAT(after<fuse_accumulation>(),
              ElementsAre(ir::kAddMatmulOp, "aten::mm", "aten::add_.Tensor"));
  EXPECT_TRUE(result_op(0).arguments(ir::MatmulArgument::kTransposesLeft).boolean());
}

TEST_F(Passes, OnlyASumOverRowsIsFusedIntoItsGradient) {
  for (const int64_t dim : {0, 1}) {
    add_to(gradient({4}), op("aten::sum.dim_IntList",
                             {feed({4, 4}), integers_value({dim}), boolean_value(false), {}}, {4}));
  }
  EXPECT_THAT(after<fuse_row_accumulation>(),
              ElementsAre(ir::kAddAllRowsOp, "aten::sum.dim_IntList", "aten::add_.Tensor"));
}

TEST_F(Passes, ATransposeBecomesAFlagOfTheMatmul) {
  fetch(op("aten::mm", {feed({2, 3}), op("aten::t", {feed({4, 3})}, {3, 4})}, {2, 4}));
  EXPECT_THAT(after<fold_transposes>(), ElementsAre(ir::kMatmulOp));
  EXPECT_TRUE(result_op(0).arguments(ir::MatmulArgument::kTransposesRight).boolean());
}

TEST_F(Passes, OnlyAMisalignedHalfMatmulIsPadded) {
  fetch(matmul(4096, 768, 50257));
  fetch(matmul(4096, 768, 50304));
  for (pb::Variable& each : *program.mutable_variables()) each.set_dtype("bfloat16");
  fetch(matmul(4096, 768, 50257));
  EXPECT_THAT(after<pad_matmuls>(), ElementsAre(ir::kMatmulOp, "aten::mm", "aten::mm"));
}

TEST_F(Passes, ACrossEntropyIsFusedUnlessItsLogSoftmaxIsNeeded) {
  const pb::Value scores =
      op("aten::_log_softmax", {feed({4, 3}), one, boolean_value(false)}, {4, 3});
  const pb::Value target = feed();
  described(target).set_dtype("int64");
  fetch(op("aten::nll_loss_forward", {scores, target, {}, one, integer_value(-100)}, {}));
  EXPECT_THAT(after<fuse_cross_entropy>(), ElementsAre(ir::kCrossEntropyOp));
  fetch(scores);
  EXPECT_EQ(after<fuse_cross_entropy>(), types_of(program.ops()));
}

TEST_F(Passes, OurKernelTakesOnlyASmallSquaredError) {
  for (const int64_t size : {64, 1 << 20})
    fetch(op("aten::mse_loss", {feed({size}), feed({size}), one}, {}));
  EXPECT_THAT(after<substitute_kernels>(), ElementsAre(ir::kMseOp, "aten::mse_loss"));
}

TEST_F(Passes, ASquaredErrorOfDynamicSizeLeavesTheChoiceToOurKernel) {
  fetch(op("aten::mse_loss", {dynamic(feed({1 << 20}), 0), dynamic(feed({1 << 20}), 0), one}, {}));
  EXPECT_THAT(after<substitute_kernels>(), ElementsAre(ir::kMseOp));
}

TEST_F(Passes, OpsOfDynamicSizeAreFusedOnlyIfTheirSizesAreAlwaysEqual) {
  const pb::Value other = dynamic(feed(), 0);
  const pb::Value negated = dynamic(op("aten::neg", {dynamic(feed(), 0)}, {4}), 0);
  fetch(dynamic(op("aten::mul.Tensor", {negated, other}, {4}), 0));
  EXPECT_THAT(after<fuse_elementwise>(), ElementsAre(ir::kElementwiseOp));
  described(other).set_symbolic_sizes(0, "width");
  EXPECT_EQ(after<fuse_elementwise>(), types_of(program.ops()));
}

TEST_F(Passes, ADynamicVariableOfAnOlderProgramHasNoKnownLayout) {
  fetch(op("aten::sigmoid", {op("aten::neg", {feed()}, {4})}, {4}));
  for (pb::Variable& each : *program.mutable_variables()) each.clear_strides();
  EXPECT_EQ(after<fuse_elementwise>(), types_of(program.ops()));
}

TEST_F(Passes, AReluIsFusedIntoTheMatmulThatOnlyItReads) {
  const pb::Value no = boolean_value(false);
  const pb::Value product =
      op(ir::kMatmulOp, {{}, feed({2, 2}), feed({2, 2}), no, no, integer_value(0)}, {2, 2});
  fetch(op("aten::relu", {product}, {2, 2}));
  EXPECT_THAT(after<fuse_relu>(), ElementsAre(ir::kMatmulReluOp));
  fetch(product);
  EXPECT_THAT(after<fuse_relu>(), ElementsAre(ir::kMatmulOp, "aten::relu"));
}

TEST_F(Passes, TheVariablesDeviceChoosesTheFusedElementwiseKernel) {
  fetch(op("aten::sigmoid", {op("aten::neg", {feed()}, {4})}, {4}));
  EXPECT_THAT(after<fuse_elementwise>(), ElementsAre(ir::kElementwiseOp));
  for (pb::Variable& each : *program.mutable_variables()) each.set_device(pb::Variable::CUDA);
  EXPECT_THAT(after<fuse_elementwise>(), ElementsAre(ir::kCudaElementwiseOp));
}

TEST_F(Passes, MatmulsGetTheChosenKernel) {
  matmul(128, 256, 1024);
  ir::MutableGraph graph(program);
  choose_matmul(graph, MatmulKernel::kBlas);
  EXPECT_THAT(types_of(program.ops()), ElementsAre("aten::mm"));
  choose_matmul(graph, MatmulKernel::kOwn);
  EXPECT_THAT(types_of(program.ops()), ElementsAre(ir::kMatmulOp));
  EXPECT_EQ(program.ops(0).arguments(ir::MatmulArgument::kKernel).integer(),
            static_cast<int>(MatmulKernel::kOwn));
}

TEST_F(Passes, RetargetingCreatesTensorsOnTheGpuAndKeepsAGuardsConstantOnTheHost) {
  const pb::Value ones = op("aten::ones", {integers_value({4}), {}, {}, {}, {}}, {4});
  const pb::Value expected = variable(pb::Variable::CONSTANT, {4});
  call(ir::kGuardOp, {ones, expected, {}});
  after(retarget, c10::Device(c10::kCUDA, 1));
  EXPECT_EQ(result.device(), "cuda:1");
  EXPECT_EQ(result_op(0).arguments(3).device(), "cuda:1");
  EXPECT_EQ(result.variables(expected.variable()).device(), pb::Variable::HOST);
  EXPECT_EQ(result.variables(ones.variable()).device(), pb::Variable::ANY);
}

TEST_F(Passes, TheUpdatesOfOneParameterGroupBecomeOneOp) {
  const pb::Value hyperparameters = feed();
  ir::Builder builder(program);
  for (const int i : {0, 1, 2}) {
    add_update_op(builder, described(weight(cat("w", i), {4})), pb::Optimizer::SGD, i / 2,
                  hyperparameters, false);
  }
  EXPECT_THAT(after(fuse_optimizer_ops), ElementsAre(ir::kMultiTensorSgdOp, ir::kMultiTensorSgdOp));
  EXPECT_EQ(result_op(0).arguments(0).list().items_size(), 2);
}

TEST_F(Passes, OnlyAProgramOfShortKernelsIsWorthCudaGraphs) {
  fetch(matmul(8, 8, 8));
  after(plan_cuda_graphs);
  EXPECT_TRUE(result.is_launch_bound());
  fetch(matmul(4096, 4096, 4096));
  after(plan_cuda_graphs);
  EXPECT_FALSE(result.is_launch_bound());
}

TEST_F(Passes, LivenessFreesAllButStateAndFetches) {
  const pb::Value x = feed();
  const pb::Value y = op("aten::mul.Tensor", {x, weight("w", {4})}, {4});
  fetch(op("aten::sin", {y}, {4}));
  after(plan_single_run_liveness);
  EXPECT_THAT(result.bodies(0).frees(), ElementsAre(x.variable(), y.variable()));
}

TEST_F(Passes, TheBackwardBodyRecomputesWhatTheForwardBodyDrops) {
  const pb::Value saved = op("aten::sin", {feed()}, {4});
  pb::Body forward = as_one_body(program).bodies(0);
  program.clear_ops();
  add_to(gradient({4}), saved);
  pb::Body backward = as_one_body(program).bodies(0);
  recompute(forward, backward, program.variables(), {.pinned = {saved.variable()}});
  EXPECT_THAT(types_of(backward.ops()), ElementsAre("aten::add_.Tensor"));
  recompute(forward, backward, program.variables(), {});
  EXPECT_THAT(types_of(backward.ops()), ElementsAre("aten::sin", "aten::add_.Tensor"));
  EXPECT_THAT(forward.frees(), ElementsAre(saved.variable()));
}

TEST_F(Passes, AGradientThatOneOpMustWriteAtOnceIsNotDeferredAtAll) {
  const pb::Value x = feed();
  const pb::Value y = feed();
  const pb::Value sum = gradient({4});
  add_to(sum, y);
  add_to(y, x);
  add_to(sum, x);
  pb::Body backward = on_one_rank().bodies(0);
  EXPECT_THAT(take_weight_gradients(backward, program.variables(), {}, {}), testing::IsEmpty());
}

TEST_F(Passes, AWeightsGradientIsDeferredUnlessWhatItReadsIsThenOverwritten) {
  const pb::Value x = feed();
  const pb::Value y = feed();
  add_to(gradient({4}), op("aten::sin", {x}, {4}));
  add_to(gradient({4}), op("aten::cos", {y}, {4}));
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
