#pragma once

#include <c10/util/Exception.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "runtime/device/gpu_library.h"

namespace tugline {

/// Tracks the CUDA graphs of one compute stream, and frees their memory when the GPU runs out. Only
/// the stream's thread uses it, and it outlives the owners of the graphs.
class GraphCache {
 public:
  explicit GraphCache(GraphFactory new_graph) : new_graph_(new_graph) {}

  bool may_record() const { return !is_paused_ && !has_run_out_; }
  void pause(bool is_paused) { is_paused_ = is_paused; }

  /// Captures `work`, and throws if that fails. Graphs with `shares` use one memory pool, so their
  /// results must be copied before the next replay.
  std::shared_ptr<DeviceGraph> record(bool shares, const std::function<void(DeviceGraph&)>& work);

  /// `drop` destroys the owner's graphs.
  void add_owner(const void* owner, std::function<void()> drop);
  void remove_owner(const void* owner) { owners_.erase(owner); }

  /// Drops all graphs, and records no more. Returns false if that cannot free anything.
  bool drop_all();

  /// Calls `work`. If that runs out of memory, drops all graphs and retries once.
  template <class Work>
  auto retry_without_graphs(const Work& work) {
    try {
      return work();
    } catch (const c10::OutOfMemoryError&) {
      if (!drop_all()) throw;
    }
    return work();
  }

 private:
  GraphFactory new_graph_;
  std::map<const void*, std::function<void()>> owners_;
  std::vector<std::weak_ptr<DeviceGraph>> sharing_;
  bool is_paused_ = false;
  bool is_recording_ = false;
  bool has_recorded_ = false;
  bool has_run_out_ = false;
};

}  // namespace tugline
