#include "runtime/train/buckets.h"

#include <algorithm>
#include <map>

#include "runtime/collective/bucket.h"
#include "runtime/schedule/replica_graph.h"

namespace tugline {
namespace {

auto key_of(const ReplicaUse& use) { return std::pair(use.kind, use.variable.name()); }

struct PlannedBucket {
  pb::Bucket bucket = {};
  std::string dtype;
  int64_t bytes = 0;
  /// The indices of its first and last use.
  int first;
  int last = first;
};

bool has_room_for(const PlannedBucket& open, const ReplicaUse& use) {
  if (use.kind == pb::Bucket::COPY) return true;
  const bool adds = use.kind == pb::Bucket::SUM || use.kind == pb::Bucket::REDUCE_SCATTER;
  return use.kind != pb::Bucket::SUM_ROWS && (!adds || open.dtype == use.variable.dtype()) &&
         open.bytes + byte_count(use.variable) <= kBucketBytes;
}

}  // namespace

void merge_uses(ReplicaUses& uses, const ReplicaUses& other) {
  uses.is_sequential |= other.is_sequential;
  for (const auto& [task, theirs] : other.of_tasks) {
    std::vector<ReplicaUse>& ours = uses.of_tasks[task];
    if (ours.empty()) ours = theirs;
    if (std::ranges::equal(ours, theirs, {}, key_of, key_of)) continue;
    std::map<std::pair<pb::Bucket::Kind, std::string>, int> unmatched;
    for (const ReplicaUse& use : ours) ++unmatched[key_of(use)];
    std::ranges::copy_if(theirs, std::back_inserter(ours),
                         [&](const ReplicaUse& use) { return unmatched[key_of(use)]-- <= 0; });
    std::ranges::stable_partition(ours, [](auto& use) { return use.kind == pb::Bucket::GATHER; });
  }
}

void plan_buckets(int64_t task, const std::vector<ReplicaUse>& uses,
                  const StatePlacement& placement, pb::RankProgram& program) {
  const int replicas = placement.mesh().replicas;
  ir::Builder builder(*program.mutable_variables());
  std::vector<PlannedBucket> planned;
  std::map<pb::Bucket::Kind, size_t> open;
  for (int i = 0; i < std::ssize(uses); ++i) {
    const ReplicaUse& use = uses[i];
    if (!open.contains(use.kind) || !has_room_for(planned[open[use.kind]], use)) {
      open[use.kind] = planned.size();
      planned.push_back({.dtype = use.variable.dtype(), .first = i});
      planned.back().bucket.set_kind(use.kind);
    }
    PlannedBucket& entry = planned[open[use.kind]];
    entry.bytes += byte_count(use.variable);
    entry.last = i;
    // It only describes the state, so no op and no estimate of memory must take it for that.
    pb::Variable description = use.variable;
    description.set_kind(pb::Variable::TEMPORARY);
    description.clear_parameter();
    entry.bucket.add_variables(builder.add(std::move(description)));
    if (use.kind < pb::Bucket::REDUCE_SCATTER) continue;
    pb::Variable parameter = use.variable;
    parameter.set_name(use.parameter);
    pb::Bucket::Rows& rows = *entry.bucket.add_rows();
    rows.add_bounds(0);
    for (int replica = 0; replica < replicas; ++replica)
      rows.add_bounds(rows_in_replica(parameter, placement, replica).second);
  }

  // A firing waits for the previous replica's buffers before its first op, and hands on its own
  // after its last, so gathers must come before them and gradients after.
  const bool relays = open.contains(pb::Bucket::COPY) && !is_reduce_task(task);
  std::multimap<int, pb::Bucket*> by_start;
  int previous_gather = -1;
  for (PlannedBucket& entry : planned) {
    const pb::Bucket::Kind kind = entry.bucket.kind();
    const int start =
        kind == pb::Bucket::GATHER ? std::exchange(previous_gather, entry.first) : entry.last;
    by_start.emplace(!relays                      ? start
                     : kind == pb::Bucket::GATHER ? 0
                     : kind == pb::Bucket::COPY   ? 1
                                                  : 2,
                     &entry.bucket);
  }
  auto& buckets = *(*program.mutable_reduction()->mutable_of_tasks())[task].mutable_buckets();
  for (const auto& [start, bucket] : by_start) {
    const int roots = relays && bucket->kind() == pb::Bucket::COPY ? replicas : 1;
    for (int root = 0; root < roots; ++root) (*buckets.Add() = *bucket).set_root(root);
  }
}

}  // namespace tugline
