#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/compiler/sharding/split.h"

namespace tugline::sharding {

/// How a share of a variable comes from a share of a weight or of the cache, with no whole made.
struct Source {
  struct Link {
    int op;
    int result;
    Split split;
  };
  int root;
  /// Of the root's dimension, from `offset` on.
  Split split;
  int64_t offset = 0;
  /// The ops from the root on. Each reads one tensor.
  std::vector<Link> links = {};
};

/// What is known of a program before anything is decided. The program must outlive it.
class Graph {
 public:
  Graph(const pb::Program& program, int cache_size);

  const pb::Variable& variable(int index) const { return program.variables(index); }
  bool is_weight(int index) const { return variable(index).kind() == pb::Variable::STATE; }

  /// None if the variable does not come from one weight, or one tensor of the cache.
  std::optional<Source> source_of(int index, Split split) const;

  /// The size of the dimension with that label in the weight of a product or lookup.
  int64_t width(int op, int label) const;

  /// Such as "layer_norm in 'blocks.0.norm'".
  std::string describe(int op) const;

  const pb::Program& program;
  const int cache_size;
  /// For each op.
  std::vector<std::optional<Axes>> axes;
  /// For each variable.
  std::vector<Shape> shapes;
  /// Whether it depends on the values of a request, and not just on its sizes.
  std::vector<bool> is_fed;
  /// Whether a product is computed from it.
  std::vector<bool> leads_to_product;
  int64_t weight_bytes = 0;

 private:
  std::vector<int> makers_;
  std::set<int> written_storages_;
  std::set<int> cache_feeds_;
};

}  // namespace tugline::sharding
