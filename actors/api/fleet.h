#pragma once

#include <functional>
#include <memory>
#include <string>

#include "actors/job/job.h"
#include "runtime/base/error.h"
#include "runtime/graphs/caller.h"
#include "runtime/rank/rank_state.h"

namespace tugline {

/// The ranks behind a `FleetExecutor`. Where each has a caller of its own, every call waits for the
/// others' and fails if one of theirs does, so a call's preparation is passed in to be run.
class Fleet {
 public:
  struct Run {
    const Caller& caller;
    std::map<int, BundlePtr> feeds;
    std::vector<std::string> fetches;
  };

  virtual ~Fleet() = default;

  /// Throws a CONFIG error if the ranks have started on another device.
  virtual void set_device(std::optional<int> gpu) = 0;
  /// Returns the layouts of the ranks that this caller serves.
  virtual Layouts init(const std::string& carrier,
                       const std::function<pb::CarrierSpec()>& declare) = 0;
  /// Returns the fetched values, and leaves the caller's root scope up to date.
  virtual BundlePtr run(const std::string& carrier, const std::function<Run()>& prepare) = 0;
  /// Null except on rank 0, and there until the ranks have started.
  virtual Job* job() = 0;
};

inline void choose_gpu(JobOptions& options, std::optional<int> gpu, bool has_started) {
  if (has_started && options.gpu != gpu) {
    throw Error(pb::Failure::CONFIG, "place must be that of the executor's first init: ",
                options.gpu ? cat("cuda:", *options.gpu) : "cpu");
  }
  options.gpu = gpu;
}

/// One caller, which starts the other ranks. With no `options.ranks`, the first graph decides.
std::unique_ptr<Fleet> make_local_fleet(JobOptions options);
/// One of the callers that meet at `options.address`.
std::unique_ptr<Fleet> make_peer_fleet(int rank, JobOptions options);

/// Calls `run` while the rank in this process works on the root scope's own tensors. Whether or not
/// it fails, what the rank has replaced is then copied back. `host` is a `Job` or a `JobClient`.
template <class Host, class Work>
void with_shared_state(Host& host, const Caller& caller, int rank, const NamedTensors& state,
                       const Work& run) {
  pb::StateNames names;
  TensorBundle shared;
  for (const auto& [name, tensor] : state) {
    names.add_names(name);
    shared.tensors.push_back(tensor);
  }
  if (state.empty()) return run();
  host.with_state([&](RankState& rank_state) { rank_state.adopt(names, shared); });
  auto copy_back = [&] {
    BundlePtr held;
    host.with_state([&](RankState& rank_state) {
      // A job that has died mid-run has not undone its writes.
      rank_state.abort({});
      held = rank_state.fetch(names);
    });
    caller.write_back(rank, names, *held);
  };
  try {
    run();
  } catch (...) {
    copy_back();
    throw;
  }
  copy_back();
}

}  // namespace tugline
