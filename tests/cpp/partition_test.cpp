#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "runtime/compiler/cost/cost.h"
#include "runtime/compiler/partition/training_stages.h"
#include "tests/cpp/program_builder.h"

namespace tugline {
namespace {

using testing::ElementsAre;
using testing::Pair;

/// A chain of matmuls with weights w0, w1, ..., whose rows have these widths.
ProgramBuilder chain(const std::vector<int64_t>& widths) {
  constexpr int64_t kRows = 512;
  ProgramBuilder builder;
  pb::Value value = builder.variable(pb::Variable::FEED, {kRows, widths[0]});
  for (size_t i = 1; i < widths.size(); ++i) {
    const pb::Value weight =
        builder.variable(pb::Variable::STATE, {widths[i - 1], widths[i]}, cat("w", i - 1));
    value = builder.op("aten::mm", {value, weight}, {kRows, widths[i]});
  }
  return builder;
}

Cuts balanced_cuts(const pb::Program& program, int stages, const Owners& owners,
                   int micro_batches = 1) {
  return choose_cuts(program, {.stages = stages, .micro_batches = micro_batches}, owners);
}

TEST(Partition, EqualLayersAreSharedEqually) {
  EXPECT_THAT(balanced_cuts(chain(std::vector<int64_t>(13, 512)).program, 4, {}),
              ElementsAre(3, 6, 9));
}

TEST(Partition, AHeavyHeadGetsAStageToItself) {
  EXPECT_THAT(balanced_cuts(chain({512, 512, 512, 512, 512, 2048}).program, 2, {}), ElementsAre(4));
}

TEST(Partition, ALaterProgramKeepsTheOwners) {
  const pb::Program program = chain(std::vector<int64_t>(7, 512)).program;
  EXPECT_THAT(balanced_cuts(program, 2, {{"w0", 0}, {"w1", 1}}), ElementsAre(1));
  EXPECT_THAT(balanced_cuts(program, 2, {{"w4", 0}}), ElementsAre(5));
}

TEST(Partition, AvoidsACutThroughAWrittenBuffer) {
  ProgramBuilder builder = chain(std::vector<int64_t>(7, 512));
  const pb::Value counter = builder.variable(pb::Variable::STATE, {1}, "counter");
  for (const int position : {0, 3}) {
    builder.add_to(counter, integer_value(1));
    builder.program.mutable_ops()->rbegin()->set_position(position);
  }
  EXPECT_THAT(balanced_cuts(builder.program, 2, {}), ElementsAre(4));
}

/// Makes `parameter` a trained one, whose gradient an op at `position` adds to.
void sum_gradient(ProgramBuilder& builder, const pb::Value& parameter, int position) {
  const auto& sizes = builder.program.variables(parameter.variable()).sizes();
  const pb::Value sum = builder.variable(pb::Variable::GRADIENT, {sizes.begin(), sizes.end()});
  builder.program.mutable_variables(sum.variable())->set_parameter(parameter.variable());
  builder.add_to(sum, integer_value(1));
  builder.program.mutable_ops()->rbegin()->set_position(position);
}

/// Six equal layers, and a table of `rows` in which the first looks up one.
ProgramBuilder chain_with_table(int64_t rows, int summed_at) {
  ProgramBuilder builder = chain(std::vector<int64_t>(7, 512));
  const pb::Value table = builder.variable(pb::Variable::STATE, {rows, 512}, "table");
  builder.op("aten::embedding", {table}, {1, 512});
  builder.program.mutable_ops()->rbegin()->set_position(0);
  sum_gradient(builder, table, summed_at);
  return builder;
}

TEST(Partition, AnUpdateWeighsMoreWithFewMicroBatches) {
  const pb::Program program = chain_with_table(8192, 0).program;
  EXPECT_THAT(balanced_cuts(program, 2, {}, 64), ElementsAre(3));
  EXPECT_THAT(balanced_cuts(program, 2, {}, 1), ElementsAre(2));
}

TEST(Partition, AGradientIsSummedByItsParametersOwner) {
  ProgramBuilder builder = chain_with_table(32768, 5);
  EXPECT_THAT(balanced_cuts(builder.program, 2, {}, 64), ElementsAre(2));
}

double last_op_seconds(const ProgramBuilder& builder) {
  return op_seconds(*builder.program.ops().rbegin(), builder.program.variables(), Processor::kCpu);
}

TEST(Cost, SomeKernelsTakeLongerThanTheirBytes) {
  auto seconds = [](const char* type, int random_ordinal = 0) {
    ProgramBuilder builder;
    builder.op(type, {builder.variable(pb::Variable::FEED, {512, 512})}, {512, 512});
    builder.program.mutable_ops(0)->set_random_ordinal(random_ordinal);
    return last_op_seconds(builder);
  };
  EXPECT_GT(seconds("aten::_log_softmax"), 2 * seconds("aten::neg"));
  EXPECT_GT(seconds("aten::bernoulli.p", 1), 10 * seconds("aten::neg"));
  EXPECT_EQ(seconds("aten::tanh_"), seconds("aten::tanh"));
}

TEST(Cost, ARecurrenceReadsItsWeightsAtEachTimeStep) {
  auto seconds = [](int64_t steps, int64_t sequences) {
    ProgramBuilder builder;
    const pb::Value input = builder.variable(pb::Variable::FEED, {steps, sequences, 256});
    const pb::Value weight = builder.variable(pb::Variable::STATE, {1024, 256});
    builder.op("aten::mkldnn_rnn_layer", {input, weight, weight}, {steps, sequences, 256});
    return last_op_seconds(builder);
  };
  EXPECT_GT(seconds(64, 2), 3 * seconds(2, 64));
}

TEST(Cost, AMatmulIsSlowerWhenAFactorOutgrowsTheCache) {
  auto seconds = [](int64_t columns) {
    ProgramBuilder builder;
    const pb::Value left = builder.variable(pb::Variable::FEED, {8, 512});
    const pb::Value right = builder.variable(pb::Variable::STATE, {512, columns});
    builder.op("aten::mm", {left, right}, {8, columns});
    return last_op_seconds(builder);
  };
  EXPECT_GT(seconds(8192), 1.3 * 8 * seconds(1024));
}

TEST(TrainingStages, ASkipGoesStraightToTheStageThatReadsIt) {
  ProgramBuilder builder = chain({8, 8, 8, 8});
  builder.op("aten::mul.Tensor",
             {builder.program.ops(2).results(0), builder.program.ops(0).results(0)}, {512, 8});
  Owners owners;
  const TrainingStages stages =
      split_for_training(builder.program, {1, 2, 3}, Layout::of(pb::ONE_F_ONE_B, 4, 4), owners);
  auto forward = [](int stage) { return task_id(stage, Phase::kForward); };
  EXPECT_THAT(stages.requirements.dependencies.channels,
              ElementsAre(Pair(forward(0), forward(1)), Pair(forward(0), forward(3)),
                          Pair(forward(1), forward(2)), Pair(forward(2), forward(3))));
  EXPECT_THAT(owners, ElementsAre(Pair("w0", 0), Pair("w1", 1), Pair("w2", 2)));
  EXPECT_TRUE(stages.requirements.dependencies.serial_stages.empty());
}

}  // namespace
}  // namespace tugline
