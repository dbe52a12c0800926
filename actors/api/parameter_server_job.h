#pragma once

#include <mutex>

#include "actors/job/job.h"
#include "runtime/rpc/post.h"

namespace tugline {

/// A job whose ranks run no graph, but hold residents: table shards and click-through workers.
class ParameterServerJob {
 public:
  explicit ParameterServerJob(JobOptions options) : job_(std::move(options)) {}

  const std::vector<pb::Join>& nodes() const { return job_.nodes(); }
  Post& post() { return job_.post_office(); }

  /// As the `Job`'s.
  void adopt_table_shards(ParameterServerJob& inherited) {
    job_.adopt_table_shards(inherited.job_);
  }

  /// Does `work`, which uses the post. If a node is lost, it throws the job's own account of that.
  template <class Work>
  auto attempt(const Work& work) {
    try {
      return work();
    } catch (const Error& error) {
      if (error.failure().fatal()) throw_first_cause();
      throw;
    }
  }

 private:
  void throw_first_cause() {
    const std::scoped_lock lock(mutex_);
    job_.throw_first_cause();
  }

  std::mutex mutex_;
  Job job_;
};

}  // namespace tugline
