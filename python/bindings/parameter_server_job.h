#pragma once

#include <memory>

#include "actors/api/parameter_server_job.h"
#include "python/bindings/module.h"

namespace tugline {

/// `_core.ParameterServerJob`. Calls in progress keep the job alive, so closing is always safe.
class ParameterServerHandle {
 public:
  explicit ParameterServerHandle(JobOptions options)
      : server_(std::make_shared<ParameterServerJob>(std::move(options))) {}

  /// Call it without the GIL. Throws a CONFIG error once it is closed.
  std::shared_ptr<ParameterServerJob> server() const {
    if (!home_.is_current())
      throw Error(pb::Failure::CONFIG, "a forked process cannot use its parent's job");
    const std::scoped_lock lock(mutex_);
    if (!server_) throw Error(pb::Failure::CONFIG, "it is closed");
    return server_;
  }

  /// Runs `work(rpc)` with the GIL released.
  template <class Work>
  auto with_rpc(const Work& work) const {
    return without_gil([&] { return server()->with_rpc(work); });
  }

  /// In a forked child, from its copy of the parent's handle.
  void adopt_table_shards(const ParameterServerHandle& inherited) const {
    // The other handle's lock is not taken, since a thread that the child lacks may hold it.
    TUGLINE_CHECK(inherited.server_ != nullptr, "the parent's job is closed");
    server()->adopt_table_shards(*inherited.server_);
  }

  void close() {
    if (!home_.is_current()) return;
    std::shared_ptr<ParameterServerJob> last;
    const std::scoped_lock lock(mutex_);
    last.swap(server_);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<ParameterServerJob> server_;
  OwningProcess home_;
};

void bind_table(py::module_& module);

}  // namespace tugline
