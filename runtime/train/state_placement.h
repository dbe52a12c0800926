#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "messages/pipeline.pb.h"
#include "runtime/collective/device_mesh.h"
#include "runtime/compiler/sharding/shard.h"
#include "runtime/train/state_parts.h"

namespace tugline {

/// How the replicas divide a parameter's gradient and optimiser state, by ranges of dimension 0.
struct RowSharding {
  /// Returns a replica's range of so many rows. A scalar counts as one row.
  ir::Range rows_of(int replica, int replicas, int64_t rows) const;

  /// The replica that has all rows. Without one, each has an even share.
  std::optional<int> owner = {};
  /// They divide the weights in the same way.
  bool divides_weights = false;
};

/// Decides and remembers how a mesh holds each parameter and buffer within its stage. The first
/// program that uses one settles that, so that no later program moves any state.
class StatePlacement {
 public:
  explicit StatePlacement(const pb::PipelineOptions& options);

  const DeviceMesh& mesh() const { return mesh_; }
  void set_optimizer(const pb::Optimizer& optimizer);

  /// Returns the program of each tensor rank, and notes the sizes of the state.
  std::vector<pb::Program> shard_tensors(pb::Program program);
  /// Divides the state of the first of those programs among the replicas. `rank_of` gives a name's
  /// rank in a pipeline. Throws a CONFIG error if the program cannot keep to what is settled.
  void shard_rows(const pb::Program& program,
                  const std::function<int(const std::string&)>& rank_of);
  /// Throws a CONFIG error if the optimiser cannot update that parameter as it is divided.
  void check_optimizer_takes(const std::string& parameter) const;
  /// Call when a tensor has been replaced by one of other sizes.
  void resize(const std::string& name, c10::IntArrayRef sizes);

  /// Returns null for a parameter that every replica updates by itself.
  const RowSharding* rows_of(const std::string& parameter) const;
  bool divides_weights(const std::string& parameter) const;
  bool is_sliced(const std::string& parameter) const;
  /// By name, the matrices that tensor parallelism leaves whole, with the first program's reasons.
  const auto& whole_weights() const { return whole_weights_; }

  /// `name` is that of a parameter or buffer, or of its gradient or optimiser state, and `stage`
  /// is its rank in a pipeline. The first returns every rank's part, and the second leaves out
  /// copies: it takes what all replicas have from `replica`.
  std::vector<StatePart> copies_of(const std::string& name, int stage) const;
  TiledState tiles_of(const std::string& name, int stage, int replica) const;

 private:
  struct Placed {
    std::vector<int64_t> sizes;
    std::optional<RowSharding> rows = {};
    bool has_rows_settled = false;
    bool is_trained = false;
  };
  /// What an optimiser needs to see at once.
  enum class Grain : uint8_t { kRows, kParameter, kAllParameters };

  RowSharding choose_rows(const pb::Variable& variable, int stage);
  void settle(const pb::Variable& variable, Placed& placed, bool is_written, bool is_trained);

  DeviceMesh mesh_;
  bool is_exact_;
  bool shards_weights_;
  /// It has an entry for each parameter, trained or not.
  std::map<std::string, Grain> grains_;
  std::map<std::string, Placed> placed_;
  StateSlices slices_;
  std::map<std::string, pb::CostEstimate::WholeWeight> whole_weights_;
  /// By a pipeline's rank, the bytes of the whole parameters that each replica owns.
  std::map<int, std::vector<int64_t>> loads_;
};

}  // namespace tugline
