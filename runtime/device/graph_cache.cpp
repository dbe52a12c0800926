#include "runtime/device/graph_cache.h"

#include "runtime/base/log.h"
#include "runtime/device/device_graph.h"

namespace tugline {

std::shared_ptr<DeviceGraph> GraphCache::record(bool shares,
                                                const std::function<void(DeviceGraph&)>& work) {
  std::erase_if(sharing_, [](const auto& each) { return each.expired(); });
  std::shared_ptr<DeviceGraph> graph = new_graph_();
  graph->begin(shares && !sharing_.empty() ? sharing_.front().lock().get() : nullptr);
  std::exception_ptr failure;
  is_recording_ = true;
  try {
    work(*graph);
  } catch (...) {
    failure = std::current_exception();
  }
  is_recording_ = false;
  try {
    graph->end();
  } catch (const std::exception&) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
  if (shares) sharing_.push_back(graph);
  has_recorded_ = true;
  return graph;
}

void GraphCache::add_owner(const void* owner, std::function<void()> drop) {
  owners_[owner] = std::move(drop);
}

bool GraphCache::drop_all() {
  if (is_recording_ || !std::exchange(has_recorded_, false)) return false;
  log::line(log::Level::kInfo, log::kNoRank, "replay",
            "the GPU is out of memory, so all graphs are dropped");
  has_run_out_ = true;
  for (const auto& [owner, drop] : owners_) drop();
  return true;
}

}  // namespace tugline
