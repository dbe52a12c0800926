#pragma once

#include <map>
#include <string>
#include <vector>

#include "messages/serving.pb.h"

namespace tugline {

/// A slice of the weight named `source`.
struct WeightSlice {
  std::string source;
  pb::Slice slice;
};

/// One rank's part of a tensor-parallel forward pass.
struct ShardedProgram {
  /// Its ops keep their positions, so one set of cuts suits all ranks.
  pb::Program program;
  /// The sliced weights, by their names in `program`. Equal names mean equal slices.
  std::map<std::string, WeightSlice> slices;
  /// An entry for every weight, in the order of first use. They are the same on all ranks.
  std::vector<pb::WeightSharding> weights;
};

/// Applies tensor parallelism to a program that has no dead code and changes no state. Feeds and
/// fetches are replicated, except that the last `cache_size` of each are a `pb::Decoder`'s KV
/// cache. A rank may keep only a shard of the cache, and its variables then have the shard's sizes.
ShardedProgram shard(const pb::Program& program, int degree, int rank, int cache_size = 0);

}  // namespace tugline
