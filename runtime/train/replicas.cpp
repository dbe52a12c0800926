#include "runtime/train/replicas.h"

#include <map>
#include <utility>

#include "runtime/schedule/replica_graph.h"

namespace tugline {
namespace {

// Large enough that a collective's latency is small beside its time on the wire, and small enough
// that little is left when the backward pass ends.
constexpr int64_t kBucketBytes = 4 << 20;

}  // namespace

pb::RankProgram in_replica(pb::RankProgram program, int replica) {
  for (pb::Body& body : *program.mutable_bodies()) {
    body.set_task(task_in_replica(body.task(), replica));
    for (auto* channels : {body.mutable_sends(), body.mutable_receives()}) {
      for (pb::Channel& channel : *channels)
        channel.set_peer(task_in_replica(channel.peer(), replica));
    }
  }
  return program;
}

pb::Reduction plan_reduction(const Variables& variables, const std::vector<int>& sums,
                             const std::vector<int>& copies) {
  pb::Reduction reduction;
  auto add = [&](pb::Bucket::Kind kind, const std::vector<int>& members) {
    if (members.empty()) return;
    pb::Bucket& bucket = *reduction.add_buckets();
    bucket.set_kind(kind);
    bucket.mutable_variables()->Assign(members.begin(), members.end());
  };
  struct Open {
    std::vector<int> members;
    int64_t bytes = 0;
  };
  // Gradients and other state have separate buckets, one for each dtype.
  std::map<std::pair<bool, std::string>, Open> open;
  for (const int index : sums) {
    const pb::Variable& variable = variables[index];
    const int64_t bytes = byte_count(variable);
    if (element_count(variable) == 0) continue;
    // These are reduced in place, without a copy into a bucket.
    if (variable.sparse() || bytes >= kBucketBytes) {
      add(variable.sparse() ? pb::Bucket::SUM_ROWS : pb::Bucket::SUM, {index});
      continue;
    }
    Open& bucket = open[{variable.kind() != pb::Variable::GRADIENT, variable.dtype()}];
    bucket.members.push_back(index);
    bucket.bytes += bytes;
    if (bucket.bytes >= kBucketBytes) add(pb::Bucket::SUM, std::exchange(bucket, {}).members);
  }
  for (const auto& [key, bucket] : open) add(pb::Bucket::SUM, bucket.members);
  add(pb::Bucket::COPY, copies);
  return reduction;
}

}  // namespace tugline
