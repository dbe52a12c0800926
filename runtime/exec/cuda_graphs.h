#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <list>
#include <memory>
#include <set>
#include <unordered_set>
#include <vector>

#include "runtime/device/graph_cache.h"
#include "runtime/ir/graph.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// What all the graphed segments of one program share. It outlives them.
struct CudaGraphContext {
  CudaGraphContext(GraphCache& graphs, const pb::RankProgram& program);

  GraphCache& graphs;
  const ir::Graph program;
  /// Only then are graphs worth the memory that they hold.
  bool is_launch_bound;
  /// For each variable, whether an op changes its storage after the forward pass.
  std::vector<bool> is_written_late;
  /// The memory that captures own. Its addresses are stable, so other graphs can read it in place.
  std::unordered_set<const c10::StorageImpl*> captured_memory;
};

/// Whether the op only launches kernels, and the same ones each time.
bool is_capturable_op(const pb::Op& op, const c10::OperatorHandle& handle,
                      const Variables& variables);

/// The ranges of `ops` that are worth a graph each. `is_capturable` has an entry for each op.
std::vector<std::pair<int, int>> segments_to_capture(const Ops& ops,
                                                     const std::vector<bool>& is_capturable,
                                                     const Variables& variables,
                                                     const CudaGraphContext& context);

/// Captures a segment of ops as a CUDA graph once its input sizes repeat, and then replays it.
///
/// A graph works on fixed addresses, so inputs that move are copied in. A capture is replayed only
/// when nothing holds its results, so a stage has one for each micro-batch in flight. Small
/// results, such as a loss, are copied out so that they do not hold a capture.
class GraphedSegment {
 public:
  using RunOps = std::function<void(DeviceGraph&, Frame&)>;

  /// The segment frees the variables in `freed` itself.
  GraphedSegment(const Ops& ops, std::pair<int, int> segment, const std::set<int>& freed,
                 const Variables& variables, const std::vector<Slot>& slots,
                 CudaGraphContext& context);
  GraphedSegment(const GraphedSegment&) = delete;
  GraphedSegment& operator=(const GraphedSegment&) = delete;
  ~GraphedSegment();

  /// Leaves in `frame` what `run_ops` would produce. If it returns false, it has done nothing.
  bool run(Frame& frame, uint64_t seed, const RunOps& run_ops);

 private:
  struct Input {
    Slot slot;
    /// It is state or a constant, or a view of one.
    bool is_static;
  };
  struct Capture;

  bool has_fixed_address(const Input& input, const at::Tensor& tensor) const;
  bool fits(const Capture& capture, Frame& frame) const;
  bool repeats(Frame& frame);
  bool make_room();
  void capture(Frame& frame, const RunOps& run_ops);
  bool launch(Capture& capture, Frame& frame, uint64_t seed);

  std::vector<Input> inputs_;
  std::vector<int> made_;
  CudaGraphContext& context_;
  /// Its results are small, so they are all copied out and the graph shares a memory pool.
  bool copies_results_ = false;
  /// The most recently used comes first.
  std::list<Capture> captures_;
  std::vector<int64_t> last_sizes_;
  int repeats_ = 0;
  uint64_t runs_ = 0;
  bool has_failed_ = false;
};

}  // namespace tugline
