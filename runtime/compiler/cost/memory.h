#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "messages/fleet.pb.h"
#include "messages/pipeline.pb.h"
#include "runtime/compiler/cost/cost.h"
#include "runtime/schedule/topology.h"

namespace tugline {

/// How far a body raises its scope's memory at most, and by how much it has when it ends.
struct Footprint {
  int64_t peak = 0;
  int64_t kept = 0;
};

/// Returns the memory that a kernel takes while it runs, beyond its arguments and results.
int64_t scratch_bytes(const pb::Op& op, const Variables& variables, Processor processor);

/// Returns a number that no rank's predicted peak exceeds under any layout, without a simulation.
int64_t peak_bound(const pb::Program& program, int micro_batches);

/// Predicts each rank's peak memory above an idle rank's, from its programs and the order in which
/// its tasks fire. It takes time linear in the ops and the firings.
class MemoryModel {
 public:
  /// `topology` must outlive it.
  MemoryModel(const Topology& topology, int ranks, Processor processor,
              const pb::Optimizer& optimizer);

  /// Call for every program before the first firing. Those of the whole step come first, since
  /// they know which part of the state a replica has.
  void add(const pb::RankProgram& program, int micro_batches);
  /// Call once for each scope in which a task runs its ops, in the order of the run.
  void fire(int task);
  /// Sets each rank's `activation_bytes`, `optimizer_bytes` and `peak_bytes`.
  void fill(pb::CostEstimate& estimate) const;

 private:
  /// A quantity that rises and falls.
  struct Level {
    int64_t now = 0;
    int64_t peak = 0;

    void add(const Footprint& footprint);
  };
  struct Rank {
    /// The bytes of each variable that outlives the step, by name.
    std::map<std::string, int64_t> state;
    /// The state that other ranks send, which stays in their messages.
    std::set<std::string> received;
    /// The trained parameters that only other replicas update.
    std::set<std::string> updated_elsewhere;
    std::set<std::string> op_types;
    int64_t optimizer_bytes = 0;
    /// The batch, constants, and what an abort needs.
    int64_t fixed_bytes = 0;
    int64_t program_bytes = 0;
    /// The temporaries of all scopes, and what the allocator holds for them and for kernels.
    Level activations;
    Level allocated;
  };
  /// A link keeps its buffers by sender, receiver and size class.
  using BufferClass = std::tuple<int, int, int>;
  struct Buffers {
    int64_t bytes_each = 0;
    Level count;
  };
  struct Task {
    Footprint activations;
    Footprint allocated;
    /// The buffers of the messages that a firing sends, and of those that it is the last to use.
    std::vector<Buffers*> fills;
    std::vector<Buffers*> frees;
  };

  void add_state(const pb::Op& op, const Variables& variables, Rank& rank) const;
  /// Returns the bytes that an optimiser's op keeps in its state variable `entry`.
  int64_t entry_bytes(const pb::Op& op, int entry, const Variables& variables) const;
  void add_messages(const pb::RankProgram& program, const std::map<int, int64_t>& last_holders);

  const Topology& topology_;
  Processor processor_;
  /// By parameter, the elements of state that its optimiser keeps for each of its elements.
  std::map<std::string, double> moments_;
  std::vector<Rank> ranks_;
  std::vector<Task> tasks_;
  std::map<BufferClass, Buffers> buffers_;
};

/// Returns the bytes of each message on a channel.
int64_t message_bytes(const pb::Channel& channel, const Variables& variables);

}  // namespace tugline
