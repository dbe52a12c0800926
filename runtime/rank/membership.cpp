#include "runtime/rank/membership.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/rank/rank_assignment.h"
#include "runtime/transport/identity.h"

namespace tugline {

bool is_overdue(int missed_beats, std::chrono::duration<double> timeout) {
  // A healthy peer's heartbeat may fall just after two ticks in a row.
  return missed_beats > 2 && missed_beats * kHeartbeatInterval >= timeout;
}

Membership::Membership(int size, std::chrono::duration<double> timeout)
    : timeout_(timeout), nodes_(size), silent_ticks_(size) {}

int Membership::free_rank_for(const pb::Join& node) const {
  auto no_place = [](const auto&... why) {
    return Error(pb::Failure::NODE, "the job has no place for it: ", why...);
  };
  if (missing() == 0) throw no_place("all of its ", size(), " ranks are taken");
  const std::optional<int> numbered = node.has_rank() ? std::optional(node.rank())
                                      : node.has_launcher_rank()
                                          ? std::optional(node.launcher_rank())
                                          : std::nullopt;
  if (!numbered)
    return static_cast<int>(
        std::ranges::find(silent_ticks_, false, &std::optional<int>::has_value) -
        silent_ticks_.begin());
  if (*numbered < 0 || *numbered >= size()) throw no_place("it has no rank ", *numbered);
  if (silent_ticks_[*numbered])
    throw no_place(describe_node(nodes_[*numbered]), " has rank ", *numbered);
  return *numbered;
}

int Membership::join(pb::Join node) {
  if (silent_ticks_[0] && node.torch_version() != nodes_[0].torch_version()) {
    throw Error(pb::Failure::NODE, "it has torch ", node.torch_version(), ", and rank 0 has torch ",
                nodes_[0].torch_version());
  }
  const int rank = free_rank_for(node);
  nodes_[rank] = std::move(node);
  silent_ticks_[rank] = 0;
  return rank;
}

std::vector<int> Membership::finalize_ranks() {
  std::vector<int> joined;
  std::vector<pb::Join> present;
  for (int rank = 0; rank < size(); ++rank) {
    if (!silent_ticks_[rank]) continue;
    joined.push_back(rank);
    present.push_back(nodes_[rank]);
  }
  std::erase(silent_ticks_, std::nullopt);
  nodes_.clear();
  std::vector<int> earlier;
  for (const int index : assign_ranks(present)) {
    nodes_.push_back(present[index]);
    earlier.push_back(joined[index]);
  }
  disambiguate_hosts(nodes_);
  return earlier;
}

int Membership::missing() const {
  return static_cast<int>(std::ranges::count(silent_ticks_, false, &std::optional<int>::has_value));
}

std::string Membership::describe_missing() const {
  return missing() == 0 ? "all are here"
                        : cat(missing(), missing() == 1 ? " is" : " are", " missing");
}

std::string Membership::describe_progress() const {
  std::string present;
  for (int rank = 1; rank < size(); ++rank) {
    if (silent_ticks_[rank])
      present += cat(present.empty() ? " (" : ", ", describe_node(nodes_[rank]));
  }
  const int joined = size() - 1 - missing();
  return cat(joined, " of ", size() - 1, " nodes ", joined == 1 ? "has" : "have", " joined",
             present, present.empty() ? "" : ")", "; ", describe_missing());
}

std::optional<pb::Failure> Membership::tick() {
  // Rank 0 is the coordinator's own process.
  for (int rank = 1; rank < size(); ++rank) {
    if (!silent_ticks_[rank] || !is_overdue(++*silent_ticks_[rank], timeout_)) continue;
    return lost(rank, cat("has been silent for ", timeout_.count(),
                          " s; it is stopped or cut off, or its machine is overloaded"));
  }
  return std::nullopt;
}

pb::Failure Membership::lost(int rank, const std::string& cause) const {
  return node_failure(rank, nodes_.at(rank), cause);
}

}  // namespace tugline
