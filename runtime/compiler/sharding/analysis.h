#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/compiler/sharding/axes.h"
#include "runtime/ir/graph.h"

namespace tugline::sharding {

/// How to compute a variable's shard from a shard of a weight or of the KV cache, so that no rank
/// needs the whole of it.
struct ShardSource {
  struct Link {
    int op;
    int result;
    ir::Placement placement;
  };
  int root;
  /// The placement of the root's dimension, from `offset` on.
  ir::Placement placement;
  int64_t offset = 0;
  /// The ops from the root to the variable. Each reads one tensor.
  std::vector<Link> links = {};
};

/// A program with symbolic shapes and each op's sharding rule. The program must outlive it.
struct Analysis {
  enum class Purpose : uint8_t { kServing, kTraining };

  Analysis(const pb::Program& program, int cache_size, Purpose purpose = Purpose::kServing);

  bool is_weight(int variable) const { return graph[variable].kind() == pb::Variable::STATE; }

  /// Returns nothing unless the variable comes from one weight, or one tensor of the KV cache.
  std::optional<ShardSource> source_of(int variable, ir::Placement placement) const;

  /// Returns the size of the dimension with that label in the weight of a matmul or embedding.
  int64_t width(int op, int label) const;

  /// Returns the number of elements that each shard of the op's features must be a multiple of.
  int64_t alignment(int op) const;

  /// Returns a text such as "layer_norm in 'blocks.0.norm'".
  std::string describe(int op) const;

  const pb::Program& program;
  /// This many of the last feeds and fetches are the KV cache.
  const int cache_size;
  ir::Graph graph;
  /// An op that tensor parallelism cannot shard has none.
  std::vector<std::optional<Axes>> axes;
  /// These weights are the source of no shard.
  std::set<int> whole_weights;
};

}  // namespace tugline::sharding
