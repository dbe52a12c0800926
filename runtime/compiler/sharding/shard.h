#pragma once

#include <map>
#include <string>
#include <vector>

#include "messages/serving.pb.h"

namespace tugline {

/// Some of the weight `source`.
struct WeightPart {
  std::string source;
  pb::Slice slice;
};

/// One rank's share of a forward pass.
struct ShardedProgram {
  /// Its ops keep their positions, so one set of cuts suits all ranks. Collectives are ops of
  /// runtime/kernels/collectives.h.
  pb::Program program;
  /// By the names that its sliced state has there. Equal names mean equal slices.
  std::map<std::string, WeightPart> parts;
  /// For all its state, in the order of first use. They are the same on all ranks.
  std::vector<pb::WeightFate> fates;
};

/// Tensor parallelism for a pruned program that changes no state. Every rank is fed and fetches
/// whole tensors, but for the last `cache_size` feeds and fetches. Those are a `pb::Decoder`'s
/// cache, of which a rank may keep only its share; their variables then have that share's sizes.
ShardedProgram shard(const pb::Program& program, int degree, int rank, int cache_size = 0);

}  // namespace tugline
