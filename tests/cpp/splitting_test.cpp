// The splitter's policies, the device mesh, and the placements that sharding builds on.

#include <gmock/gmock.h>

#include "runtime/collective/device_mesh.h"
#include "runtime/compiler/partition/serving_stages.h"
#include "runtime/compiler/partition/splitter.h"
#include "runtime/ir/placement.h"
#include "tests/cpp/program_builder.h"

namespace tugline {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

/// Four ops, one for each segment. The first and the last read `weight`, and the last reads `skip`.
class Splitting : public testing::Test {
 protected:
  using Routing = SplitPolicy::Routing;
  using Route = std::vector<std::pair<int, int>>;

  Splitter split(Routing routing, std::vector<int> ranks = {0, 1, 2, 3},
                 SplitPolicy::Weights weights = SplitPolicy::Weights::kCopyForEachReader) {
    SplitPolicy policy{routing, weights, std::move(ranks), {{x.variable(), 0}}};
    if (weights == SplitPolicy::Weights::kOneOwner) policy.entries[weight.variable()] = 0;
    std::vector<int> segments;
    for (const pb::Op& op : builder.program.ops()) segments.push_back(op.position());
    return {graph.emplace(builder.program), segments, std::move(policy)};
  }

  static Route route_of(const pb::Value& value, const Splitter& splitter) {
    Route route;
    for (const auto& [ends, variables] : splitter.channels()) {
      if (variables.contains(value.variable())) route.push_back(ends);
    }
    return route;
  }

  /// Segment 2 changes `skip` through a view that segment 0 has made.
  void write_through_a_view() {
    const pb::Value view = builder.op("aten::alias", {skip}, {8, 8});
    builder.program.mutable_variables(view.variable())->set_storage(skip.variable());
    builder.program.mutable_ops()->rbegin()->set_position(0);
    builder.add_to(view, integer_value(1));
    builder.program.mutable_ops()->rbegin()->set_position(2);
  }

  ProgramBuilder builder;
  pb::Value x = builder.variable(pb::Variable::FEED, {8, 8}, "x");
  pb::Value weight = builder.variable(pb::Variable::STATE, {8, 8}, "weight");
  pb::Value skip = builder.op("aten::mm", {x, weight}, {8, 8});
  pb::Value first = builder.op("aten::neg", {skip}, {8, 8});
  pb::Value second = builder.op("aten::neg", {first}, {8, 8});
  pb::Value y = builder.op("aten::addmm", {skip, second, weight}, {8, 8});
  std::optional<ir::Graph> graph;
};

TEST_F(Splitting, AValueGoesStraightToEachReaderOrAlongTheChain) {
  EXPECT_EQ(route_of(skip, split(Routing::kDirect)), (Route{{0, 1}, {0, 3}}));
  EXPECT_EQ(route_of(skip, split(Routing::kFollowWrites)), (Route{{0, 1}, {0, 3}}));
  EXPECT_EQ(route_of(skip, split(Routing::kChain)), (Route{{0, 1}, {1, 2}, {2, 3}}));
}

TEST_F(Splitting, ARankGetsAValueOnlyOnce) {
  EXPECT_EQ(route_of(skip, split(Routing::kDirect, {0, 1, 0, 1})), (Route{{0, 1}}));
}

TEST_F(Splitting, AStorageMovesThroughItsLastWriter) {
  write_through_a_view();
  EXPECT_EQ(route_of(skip, split(Routing::kFollowWrites)), (Route{{0, 1}, {1, 2}, {2, 3}}));
}

TEST_F(Splitting, AWeightIsCopiedOrBroadcastByItsOwner) {
  const Splitter copied = split(Routing::kChain);
  EXPECT_THAT(route_of(weight, copied), IsEmpty());
  EXPECT_THAT(copied.broadcasts, IsEmpty());
  const Splitter owned = split(Routing::kDirect, {0, 1, 2, 3}, SplitPolicy::Weights::kOneOwner);
  EXPECT_THAT(route_of(weight, owned), IsEmpty());
  EXPECT_THAT(owned.broadcasts, ElementsAre(Pair(weight.variable(), ElementsAre(3))));
}

TEST_F(Splitting, AKvCacheStaysOnOneStage) {
  // The cache is read at position 1, and its successor is produced at position 3.
  const pb::Value cache = builder.variable(pb::Variable::FEED, {8, 8}, "cache");
  ir::Builder::replace(*builder.program.mutable_ops(1), "aten::mul.Tensor", {skip, cache});
  for (const pb::Value& fetch : {second, y}) builder.program.add_fetches(fetch.variable());
  ASSERT_GT(choose_cuts(builder.program, {.stages = 3}, {}).back(), 1);
  EXPECT_LE(choose_cuts(builder.program, {.stages = 3, .cache_size = 1}, {}).back(), 1);

  GrowingDims growing_dims;
  growing_dims.Add(0);
  const auto parts = split_for_serving(builder.program, growing_dims, {1});
  EXPECT_THAT(parts[0].growing_dims(), IsEmpty());
  EXPECT_EQ(parts[0].program().fetches_size(), 1);
  const pb::RankProgram& last = parts[1].program();
  ASSERT_EQ(last.feeds_size(), 2);
  EXPECT_EQ(last.variables(last.feeds(1)).name(), "cache");
}

TEST(DeviceMesh, NumbersRanksInRowMajorOrder) {
  const DeviceMesh mesh = DeviceMesh::of_ranks(24, 2, 4);
  EXPECT_EQ(mesh.stages, 3);
  EXPECT_EQ(mesh.coordinate(17), (DeviceMesh::Coordinate{.replica = 1, .stage = 1, .tensor = 1}));
  for (int rank = 0; rank < mesh.ranks(); ++rank) EXPECT_EQ(mesh.rank(mesh.coordinate(rank)), rank);
  EXPECT_THAT(mesh.group(17, DeviceMesh::Axis::kReplica), ElementsAre(5, 17));
  EXPECT_THAT(mesh.group(17, DeviceMesh::Axis::kStage), ElementsAre(13, 17, 21));
  EXPECT_THAT(mesh.group(17, DeviceMesh::Axis::kTensor), ElementsAre(16, 17, 18, 19));
}

TEST(Placement, HeadsStayShardedWhenAViewFoldsThemIntoADynamicBatch) {
  const ir::SymSize batch{1, {0}};
  const ir::SymSize heads{4};
  const auto folded = ir::after_view(ir::Placement::in_blocks(1, {4}, 0), {batch, heads, {16}},
                                     {batch * heads, {16}});
  ASSERT_TRUE(folded.has_value());
  EXPECT_EQ(folded->dim, 0);
  EXPECT_EQ(folded->repeats, batch);
  EXPECT_THAT(folded->blocks, ElementsAre(4));
}

TEST(Placement, ASliceMustTakeWholeBlocks) {
  const auto fused = ir::Placement::in_blocks(0, {8, 4, 4}, 0);
  EXPECT_FALSE(ir::after_slice(fused, {0, 10}).has_value());
  EXPECT_TRUE(
      ir::after_slice(fused, {8, 16})->has_layout_of(ir::Placement::in_blocks(0, {4, 4}, 0)));
}

TEST(Placement, TheFirstShardsTakeTheRemainder) {
  EXPECT_EQ(ir::even_shard(7, 3, 0), ir::Range(0, 3));
  EXPECT_EQ(ir::even_shard(7, 3, 2), ir::Range(5, 7));
}

}  // namespace
}  // namespace tugline
