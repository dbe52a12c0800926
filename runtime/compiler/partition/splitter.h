#pragma once

#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "runtime/ir/graph.h"

namespace tugline {

/// All that differs between the splits for training, for serving and for `split_program`.
struct SplitPolicy {
  enum class Routing : uint8_t {
    /// A value goes from its last writer straight to each reader. The ops must list their aliases.
    kDirect,
    /// The same, but until a storage's last write it moves from segment to segment with all of its
    /// views in one message, so that exactly one copy is current.
    kFollowWrites,
    /// Each segment passes on everything that any later one reads.
    kChain,
  };
  enum class Weights : uint8_t {
    /// Each reader has a copy of its own, so state crosses a cut only after a write.
    kCopyForEachReader,
    /// Gradients stay with their owner, which broadcasts read-only state once a step.
    kOneOwner,
  };

  Routing routing = Routing::kDirect;
  Weights weights = Weights::kCopyForEachReader;
  /// The rank of each segment. The segments of one rank share a frame, and send each other nothing.
  std::vector<int> ranks = {};
  /// The segment that holds each variable before any op runs. A variable that is neither listed
  /// nor produced, such as a KV cache, is already wherever it is read.
  std::map<int, int> entries = {};
};

/// Splits a program into segments that run in order, and finds what crosses between them.
class Splitter {
 public:
  struct Transfer {
    int variable;
    int from;
    int to;
  };
  struct StorageUse {
    /// The segments that touch the storage, and the last one that changes it in place.
    std::set<int> segments;
    int last_write = -1;
  };
  /// For each pair of segments, the variables that go from the first to the second.
  using Channels = std::map<std::pair<int, int>, std::set<int>>;

  /// `segments` has one for each op. The graph must outlive the splitter.
  Splitter(const ir::Graph& graph, const std::vector<int>& segments, SplitPolicy policy);

  /// Has the variable's final value reach `reader`, though none of its ops may read it.
  void route(int variable, int reader);

  /// Returns the last segment that produces or changes the variable, or else its entry, or -1.
  int holder(int variable) const { return holders_[variable]; }
  const StorageUse& storage(int variable) const { return storages_[graph_[variable].storage()]; }
  Channels channels() const;

  /// The ops of each segment.
  std::vector<pb::Body> bodies;
  /// They are in the order in which readers ask for them, and may repeat.
  std::vector<Transfer> transfers;
  /// For each read-only variable of `kOneOwner`, its readers on other ranks than the owner's.
  std::map<int, std::set<int>> broadcasts;

 private:
  /// Returns the segment up to which a value moves one segment at a time.
  int relay_end(const StorageUse& use, int reader) const;
  int rank(int segment) const { return policy_.ranks[segment]; }

  const ir::Graph& graph_;
  SplitPolicy policy_;
  std::vector<int> holders_;
  std::vector<StorageUse> storages_;
  /// Each entry is a variable, the segment that has sent it, and the rank that it has reached.
  std::set<std::tuple<int, int, int>> delivered_;
};

/// Returns 0, 1, ..., for a policy in which each segment has a rank to itself.
std::vector<int> separate_ranks(size_t segments);

/// Adds a channel to the bodies at its two ends.
void add_channel(pb::Body& from, pb::Body& to, pb::Channel channel);

}  // namespace tugline
