#pragma once

#include <vector>

namespace tugline {

/// Arranges a job's ranks on three named axes. Ranks are numbered in row-major order, so those of
/// one tensor-parallel group are neighbours, and so are those of one replica.
struct DeviceMesh {
  /// A rank's index on each axis. `stage` counts the ranks of a pipeline, each of which may hold
  /// several of its stages.
  struct Coordinate {
    int replica = 0;
    int stage = 0;
    int tensor = 0;

    bool operator==(const Coordinate&) const = default;
  };
  enum class Axis { kReplica, kStage, kTensor };

  /// The stage axis takes the ranks that the other two leave.
  static DeviceMesh of_ranks(int ranks, int replicas, int tensor = 1) {
    return {replicas, ranks / (replicas * tensor), tensor};
  }

  int ranks() const { return replicas * stages * tensor; }
  int rank(Coordinate at) const { return (at.replica * stages + at.stage) * tensor + at.tensor; }
  Coordinate coordinate(int rank) const {
    return {rank / (stages * tensor), rank / tensor % stages, rank % tensor};
  }

  /// Returns the ranks that differ from `member` only on `axis`, in order. It is one of them.
  std::vector<int> group(int member, Axis axis) const {
    Coordinate at = coordinate(member);
    int& index = axis == Axis::kReplica ? at.replica : axis == Axis::kStage ? at.stage : at.tensor;
    const int size = axis == Axis::kReplica ? replicas : axis == Axis::kStage ? stages : tensor;
    std::vector<int> members(size);
    for (index = 0; index < size; ++index) members[index] = rank(at);
    return members;
  }

  int replicas = 1;
  int stages = 1;
  int tensor = 1;
};

}  // namespace tugline
