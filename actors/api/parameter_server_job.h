#pragma once

#include <mutex>

#include "actors/job/job.h"
#include "runtime/rpc/router.h"

namespace tugline {

/// A job whose ranks run no graph, but host table shards, dense shards and click-through workers.
class ParameterServerJob {
 public:
  explicit ParameterServerJob(JobOptions options) : job_(std::move(options)) {}

  const std::vector<pb::Join>& nodes() const { return job_.nodes(); }

  /// It works as in `Job`.
  void adopt_table_shards(ParameterServerJob& inherited) {
    job_.adopt_table_shards(inherited.job_);
  }

  /// Calls `work(rpc)`. If a node is lost, it throws the job's fuller explanation of that.
  template <class Work>
  auto with_rpc(const Work& work) {
    try {
      return work(job_.rpc());
    } catch (const Error& error) {
      if (!error.failure().fatal()) throw;
      const std::scoped_lock lock(mutex_);
      job_.throw_first_cause();
      throw;
    }
  }

 private:
  std::mutex mutex_;
  Job job_;
};

}  // namespace tugline
