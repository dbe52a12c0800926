#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <list>
#include <memory>
#include <set>
#include <unordered_set>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/device/graph_cache.h"
#include "runtime/ir/ops.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// What all the replays of one program share. It outlives them.
struct ReplaySetting {
  ReplaySetting(GraphCache& graphs, const pb::RankProgram& program);

  GraphCache& graphs;
  /// Whether its kernels are so short that the GPU would wait for their launches. Otherwise graphs
  /// would gain nothing for the memory that they hold.
  bool is_launch_bound;
  /// The storages that some op changes in place, and that one does after the forward pass.
  std::set<int> written;
  std::set<int> written_late;
  /// Those that are kept until the run is over.
  std::set<int> fetched;
  /// The memory that recordings own. Its addresses come back, so others can record on it.
  std::unordered_set<const c10::StorageImpl*> recorded;
};

/// Whether the op only puts kernels on the stream, and the same ones each time.
bool can_be_recorded(const pb::Op& op, const c10::OperatorHandle& handle,
                     const Variables& variables);

/// The ranges of `ops` that are worth a graph each. `is_recordable` has an entry for each op.
std::vector<std::pair<int, int>> stretches_to_replay(const Ops& ops,
                                                     const std::vector<bool>& is_recordable,
                                                     const Variables& variables,
                                                     const ReplaySetting& setting);

/// Runs a stretch of ops as a device graph, once their sizes repeat.
///
/// A graph works on fixed addresses. So inputs that move are copied, and a recording is used again
/// only when nothing holds its results: a stage has one for each micro-batch that it has in flight.
/// Results that would hold a recording for little, such as a loss, are copied out.
class Replay {
 public:
  using Recorder = std::function<void(DeviceGraph&, Frame&)>;

  /// The stretch frees the variables in `freed` itself.
  Replay(const Ops& ops, std::pair<int, int> stretch, const std::set<int>& freed,
         const Variables& variables, const std::vector<Slot>& slots, ReplaySetting& setting);
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  /// Leaves in `frame` what `run_ops` would make. If it returns false, it has done nothing.
  bool run(Frame& frame, uint64_t seed, const Recorder& run_ops);

 private:
  struct Input {
    Slot slot;
    /// It is state or a constant, or a view of such.
    bool stays;
  };
  struct Recording;

  bool has_fixed_address(const Input& input, const at::Tensor& tensor) const;
  bool fits(const Recording& recording, Frame& frame) const;
  bool repeats(Frame& frame);
  bool make_room();
  void record(Frame& frame, const Recorder& run_ops);
  bool launch(Recording& recording, Frame& frame, uint64_t seed);

  std::vector<Input> inputs_;
  std::vector<int> made_;
  const Variables& variables_;
  ReplaySetting& setting_;
  /// Little of what it makes outlives it. So all of that is copied out, and it shares a pool.
  bool keeps_no_results_ = false;
  /// The most recently used comes first.
  std::list<Recording> recordings_;
  std::vector<int64_t> last_sizes_;
  int repeats_ = 0;
  uint64_t runs_ = 0;
  bool has_failed_ = false;
};

}  // namespace tugline
