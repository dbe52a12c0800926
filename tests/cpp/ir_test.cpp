#include <gmock/gmock.h>

#include "runtime/base/error.h"
#include "runtime/ir/graph.h"
#include "runtime/ir/traits.h"
#include "runtime/ir/verifier.h"
#include "tests/cpp/program_builder.h"

namespace tugline {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// `y = sin(x)`, and then `cos(y)` is fetched.
class Ir : public testing::Test, protected ProgramBuilder {
 protected:
  Ir() { program.add_fetches(z.variable()); }

  std::string violation(ir::Inputs inputs = ir::Inputs::kDeclared) const {
    return ir::verify(program, inputs).value_or("");
  }
  pb::Variable& at(const pb::Value& value) { return *program.mutable_variables(value.variable()); }

  const pb::Value x = variable(pb::Variable::FEED, {4});
  const pb::Value y = op("aten::sin", {x}, {4});
  const pb::Value z = op("aten::cos", {y}, {4});
};

TEST_F(Ir, AGraphKnowsProducersUsesAndWritesThroughViews) {
  const pb::Value view = op("aten::alias", {y}, {4});
  at(view).set_storage(y.variable());
  add_to(view, x);
  const ir::Graph graph(program);
  EXPECT_EQ(graph.producer(x), -1);
  EXPECT_EQ(graph.producer(z), 1);
  EXPECT_EQ(graph.use_count(y), 2);
  EXPECT_EQ(graph.last_use(y), 2);
  EXPECT_EQ(graph.last_use(z), graph.size());
  EXPECT_EQ(graph.last_write(y), 3);
  EXPECT_FALSE(graph.is_unchanged(y));
  EXPECT_TRUE(graph.is_immutable(x));
  EXPECT_THAT(graph.live_ins(), ElementsAre(x.variable()));
  EXPECT_THAT(graph.backward_slice({.outputs = {y.variable()}, .includes_views = true}),
              ElementsAre(true, false, true, true));
}

TEST_F(Ir, EditsKeepTheIndicesOfOpsUntilTheCommit) {
  ir::MutableGraph graph(program);
  graph.insert_before(0).call("aten::exp", {x}, {y});
  graph.erase(0);
  graph.insert_before(1).call("aten::_assert_async", {y});
  EXPECT_EQ(graph.op(1).type(), "aten::cos");
  graph.commit();
  EXPECT_THAT(types_of(program.ops()),
              ElementsAre("aten::exp", "aten::_assert_async", "aten::cos"));
  EXPECT_EQ(program.ops(1).position(), 1);
}

TEST(Traits, ANameCoversOverloadsAndInPlaceFormsOnlyWhereItsRowSaysSo) {
  EXPECT_TRUE(ir::has_trait("aten::add_.Tensor", ir::kElementwise));
  EXPECT_FALSE(ir::has_trait("acme::add", ir::kElementwise));
  EXPECT_TRUE(ir::has_trait("aten::max.dim", ir::kReduction));
  EXPECT_FALSE(ir::has_trait("aten::max.other", ir::kReduction));
  EXPECT_TRUE(ir::has_trait(ir::kAddMatmulOp, ir::kMatmul));
  EXPECT_TRUE(ir::has_trait("aten::masked_fill_.Tensor", ir::kSyncsWithHost));
  EXPECT_FALSE(ir::has_trait("aten::masked_fill_.Scalar", ir::kSyncsWithHost));
  EXPECT_FALSE(ir::has_trait(ir::kAllReduceOp, ir::kCapturable));
}

using IrVerifier = Ir;

TEST_F(IrVerifier, RejectsAUseBeforeItsDefinition) {
  EXPECT_EQ(violation(), "");
  program.mutable_ops()->SwapElements(0, 1);
  EXPECT_EQ(violation(ir::Inputs::kImplicit), "in aten::cos, %1 is used before it is defined");
}

TEST_F(IrVerifier, AcceptsAnUndefinedInputOnlyInAPartOfAProgram) {
  program.mutable_ops()->DeleteSubrange(0, 1);
  EXPECT_THAT(violation(), HasSubstr("%1 is used and never defined"));
  EXPECT_EQ(violation(ir::Inputs::kImplicit), "");
}

TEST_F(IrVerifier, RejectsAnUndeclaredFeedAndAFetchThatNothingProduces) {
  program.mutable_ops()->RemoveLast();
  EXPECT_EQ(violation(), "%2 is used and never defined");
  program.clear_feeds();
  EXPECT_THAT(violation(), HasSubstr("%0 is used and never defined"));
}

TEST_F(IrVerifier, RejectsIndicesOutOfRange) {
  program.mutable_ops(1)->add_writes(9);
  EXPECT_THAT(violation(), HasSubstr("no variable 9"));
  program.add_feeds(-1);
  EXPECT_THAT(violation(), HasSubstr("no variable -1"));
  program.add_finite(1);
  EXPECT_THAT(violation(), HasSubstr("no fetch 1"));
}

TEST_F(IrVerifier, RejectsAStorageThatIsAViewAndStridesThatDoNotFit) {
  at(y).set_storage(x.variable());
  at(z).set_storage(y.variable());
  EXPECT_THAT(violation(), HasSubstr("storage of %2 is itself a view"));
  at(x).add_strides(1);
  EXPECT_THAT(violation(), HasSubstr("%0 has invalid sizes or strides"));
}

TEST_F(IrVerifier, RejectsAWriteToAConstant) {
  add_to(variable(pb::Variable::CONSTANT, {4}), x);
  EXPECT_THAT(violation(), HasSubstr("the constant %3 is changed"));
}

TEST_F(IrVerifier, RejectsAForwardOpThatReadsABackwardResult) {
  program.mutable_ops(0)->set_role(pb::BACKWARD);
  EXPECT_THAT(violation(), HasSubstr("which a backward op produces"));
}

TEST_F(IrVerifier, RejectsABlockThatReadsPastItsArgumentsAndACondWithOneBlock) {
  pb::Op& cond = call(ir::kCondOp, {x});
  ir::Builder(program).into(*cond.add_blocks()->mutable_ops()).call("aten::_assert_async", {y});
  EXPECT_THAT(violation(), HasSubstr("two blocks"));
  cond.add_blocks();
  EXPECT_THAT(violation(), HasSubstr("%1 is not visible in the block"));
  *cond.add_arguments() = y;
  EXPECT_EQ(violation(), "");
}

TEST_F(IrVerifier, CountsWhatAChannelReceivesAsDefined) {
  program.clear_feeds();
  pb::RankProgram part = as_one_body(program);
  EXPECT_TRUE(ir::verify(part).has_value());
  part.mutable_bodies(0)->add_receives()->add_variables(x.variable());
  EXPECT_EQ(ir::verify(part), std::nullopt);
}

TEST_F(IrVerifier, RejectsAStoredProgramWithARepeatedName) {
  at(x).set_name("x");
  at(y).set_name("x");
  EXPECT_THAT([&] { ir::check_stored(program, ir::Inputs::kImplicit); },
              testing::ThrowsMessage<Error>(HasSubstr("same name")));
}

}  // namespace
}  // namespace tugline
