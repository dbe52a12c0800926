#pragma once

#include <map>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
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

/// What earlier programs, or the optimiser, have settled about a pipeline's state, by name: for
/// each rank of the group its slice, or an empty vector for state that all ranks hold whole.
using StateSlices = std::map<std::string, std::vector<pb::Slice>>;

/// Returns one program for each rank of the group. It keeps to `slices`, and adds the state that it
/// meets first. State and gradients keep their names, and have their shard's sizes. Ops keep their
/// positions. The programs have the same ops and variables, and differ only in sizes and offsets.
/// `whole` gets the matrices of the program that stay whole.
std::vector<pb::Program> shard_for_training(
    const pb::Program& program, int degree, StateSlices& slices,
    std::vector<pb::CostEstimate::WholeWeight>* whole = nullptr);

}  // namespace tugline
