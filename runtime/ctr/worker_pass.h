#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "runtime/ctr/paged_array.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// One worker's part of a pass, in which keys have become indices, so that training hashes nothing.
///
/// Each row of the pass is in the cache of one worker, its owner. In a step, each owner serves each
/// worker the distinct rows that its batch requests, and gets their gradients back.
template <template <class> class Array>
struct BasicWorkerPass {
  /// What each step begins with in `steps`. Then come the counts of the rows that it requests from
  /// each worker, and of those that it serves to each.
  enum Field { kExamples, kGlobalExamples, kKeys, kHasCounts, kFields };

  template <class Visit>
  void for_each(const Visit& visit) {
    visit(keys), visit(slots), visit(steps), visit(served), visit(positions), visit(counts);
    visit(labels), visit(weights), visit(dense), visit(score_weights);
  }

  /// The keys of its cache, and the slot in which each was first seen.
  Array<uint64_t> keys;
  Array<int32_t> slots;

  // The other arrays hold the data of one step after another.
  Array<int64_t> steps;
  /// Indices into its cache, for worker after worker.
  Array<uint32_t> served;
  /// For each key of its batch, the key's position among the rows that it is served.
  Array<uint32_t> positions;
  /// The number of keys in each slot of each example. A step in which all are 1 has none.
  Array<uint32_t> counts;
  Array<float> labels;
  /// The weights of a global batch add up to 1.
  Array<float> weights;
  Array<float> dense;
  /// The weights as they were read. Only a worker on a GPU has them, and counts its own scores.
  Array<float> score_weights;
};

template <class T>
using ArrayView = std::span<const T>;
using WorkerPass = BasicWorkerPass<PagedArray>;
using WorkerPassView = BasicWorkerPass<ArrayView>;

/// Neither function copies. The view points into the bundle.
BundlePtr to_bundle(WorkerPass pass);
WorkerPassView view_of_pass(const TensorBundle& bundle);

}  // namespace tugline
