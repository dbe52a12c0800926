#include "runtime/train/state_placement.h"

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/graph.h"

namespace tugline {
namespace {

// A smaller parameter goes to one replica, because each part costs a call of the optimiser.
constexpr int64_t kFewestElementsToSplit = 1 << 14;
// A smaller weight is not worth the ops that gather it.
constexpr int64_t kFewestElementsToGather = 1 << 10;

bool has_contiguous_rows(const pb::Variable& variable) {
  return !variable.sizes().empty() &&
         (variable.strides().empty() ||
          variable.strides(0) * variable.sizes(0) == element_count(variable));
}

/// Whether a copy with the same order of dimensions has the same strides.
bool has_no_gaps(const pb::Variable& variable) {
  int64_t last = 0;
  for (int dim = 0; dim < variable.strides_size(); ++dim)
    last += (variable.sizes(dim) - 1) * variable.strides(dim);
  return variable.offset() == 0 &&
         (variable.strides().empty() || last + 1 == element_count(variable));
}

int64_t rows_in(const std::optional<pb::Slice>& slice, const std::vector<int64_t>& sizes) {
  if (!slice || slice->dim() != 0) return sizes.empty() ? 1 : sizes[0];
  int64_t rows = 0;
  for (const pb::Slice::Range& range : slice->ranges()) rows += range.end() - range.begin();
  return rows;
}

}  // namespace

ir::Range RowSharding::rows_of(int replica, int replicas, int64_t rows) const {
  if (!owner) return ir::even_shard(rows, replicas, replica);
  return {replica > *owner ? rows : 0, replica >= *owner ? rows : 0};
}

StatePlacement::StatePlacement(const pb::PipelineOptions& options)
    : mesh_{std::max(options.replicas(), 1), options.ranks(),
            std::max(options.tensor_parallel(), 1)},
      is_exact_(!options.fast()),
      shards_weights_(options.shard_weights()) {}

void StatePlacement::set_optimizer(const pb::Optimizer& optimizer) {
  for (const std::string& name : optimizer.frozen()) grains_[name] = Grain::kRows;
  int group = 0;
  for (const pb::Optimizer::Member& member : optimizer.members()) {
    const Grain grain = member.is_indivisible()                  ? Grain::kAllParameters
                        : member.kind() == pb::Optimizer::PYTHON ? Grain::kParameter
                                                                 : Grain::kRows;
    for (const int end = group + member.group_count(); group < end; ++group) {
      for (const std::string& name : optimizer.groups(group).names()) {
        grains_[name] = grain;
        if (grain != Grain::kRows) slices_.try_emplace(name);
      }
    }
  }
}

std::vector<pb::Program> StatePlacement::shard_tensors(pb::Program program) {
  for (const pb::Variable& variable : program.variables()) {
    if (variable.kind() != pb::Variable::STATE) continue;
    placed_.try_emplace(variable.name(),
                        Placed{{variable.sizes().begin(), variable.sizes().end()}});
  }
  if (mesh_.tensor > 1) {
    std::vector<pb::CostEstimate::WholeWeight> whole;
    std::vector<pb::Program> shards = shard_for_training(program, mesh_.tensor, slices_, &whole);
    for (const auto& weight : whole) whole_weights_.try_emplace(weight.name(), weight);
    return shards;
  }
  std::vector<pb::Program> programs;
  programs.push_back(std::move(program));
  return programs;
}

void StatePlacement::shard_rows(const pb::Program& program,
                                const std::function<int(const std::string&)>& rank_of) {
  if (mesh_.replicas == 1) return;
  const ir::Graph graph(program);
  std::vector<int> used;
  std::set<int> trained;
  std::set<int> aliased;
  for (int i = 0; i < program.variables_size(); ++i) {
    const pb::Variable& variable = graph[i];
    if (variable.kind() == pb::Variable::GRADIENT && graph.is_written(i))
      trained.insert(variable.parameter());
    if (variable.kind() != pb::Variable::STATE || !placed_.contains(variable.name())) continue;
    if (rank_of(variable.name()) >= 0) used.push_back(i);
    if (variable.storage() != i) aliased.insert({i, variable.storage()});
  }
  // The small ones then even out the owners' loads.
  std::ranges::stable_sort(used, std::greater(), [&](int i) { return byte_count(graph[i]); });
  for (const int i : used) {
    const pb::Variable& variable = graph[i];
    Placed& placed = placed_.at(variable.name());
    if (!std::exchange(placed.has_rows_settled, true) && element_count(variable) > 0) {
      placed.rows = choose_rows(variable, rank_of(variable.name()));
      placed.rows->divides_weights &= !graph.is_written(i) && !aliased.contains(i);
    }
    settle(variable, placed, graph.is_written(i), trained.contains(i));
  }
}

RowSharding StatePlacement::choose_rows(const pb::Variable& variable, int stage) {
  const auto grain = grains_.find(variable.name());
  if (grain == grains_.end()) return {.owner = 0};
  RowSharding rows{.divides_weights = shards_weights_ && !variable.has_sparse_gradient() &&
                                      element_count(variable) >= kFewestElementsToGather &&
                                      has_no_gaps(variable)};
  // A kernel's last bit, and a norm's, may depend on where a tensor begins and ends.
  const bool is_split = !is_exact_ && grain->second == Grain::kRows &&
                        element_count(variable) >= kFewestElementsToSplit &&
                        has_contiguous_rows(variable) && variable.sizes(0) >= mesh_.replicas;
  if (is_split) return rows;
  std::vector<int64_t>& loads = loads_.try_emplace(stage, mesh_.replicas).first->second;
  const auto least =
      grain->second == Grain::kAllParameters ? loads.begin() : std::ranges::min_element(loads);
  *least += byte_count(variable);
  rows.owner = static_cast<int>(least - loads.begin());
  return rows;
}

void StatePlacement::settle(const pb::Variable& variable, Placed& placed, bool is_written,
                            bool is_trained) {
  const std::string& name = variable.name();
  if (is_written && divides_weights(name)) {
    throw Error(pb::Failure::CONFIG, "the model now changes '", name,
                "' in place, and the replicas have divided it; pass shard_weights=False");
  }
  if (!is_trained) return;
  const bool is_first = !std::exchange(placed.is_trained, true);
  if (!variable.has_sparse_gradient()) {
    if (!placed.rows && element_count(variable) > 0) placed.rows = RowSharding{.owner = 0};
    return;
  }
  const auto grain = grains_.find(name);
  // To exchange the touched rows costs far less than to gather all updated ones.
  if (is_first && !divides_weights(name) &&
      (grain == grains_.end() || grain->second != Grain::kAllParameters)) {
    placed.rows.reset();
  }
  if (placed.rows && !placed.rows->owner) {
    throw Error(pb::Failure::CONFIG, "'", name,
                "' now gets a sparse gradient, and the replicas have divided its rows; make it "
                "with sparse=False");
  }
}

void StatePlacement::check_optimizer_takes(const std::string& parameter) const {
  const auto grain = grains_.find(parameter);
  if (grain == grains_.end() || grain->second == Grain::kRows) return;
  const RowSharding* rows = rows_of(parameter);
  const bool is_apart =
      rows != nullptr && (grain->second == Grain::kParameter ? !rows->owner : rows->owner != 0);
  if (!is_apart && !is_sliced(parameter)) return;
  throw Error(pb::Failure::CONFIG, "'", parameter,
              "' was divided among ranks before its optimizer got it, and only SGD, Adam and AdamW "
              "can update a part; give it to the optimizer before the pipeline opens");
}

void StatePlacement::resize(const std::string& name, c10::IntArrayRef sizes) {
  const auto placed = placed_.find(name);
  if (placed == placed_.end() || sizes.equals(placed->second.sizes)) return;
  placed->second.sizes = sizes.vec();
  slices_[name].clear();
  if (std::optional<RowSharding>& rows = placed->second.rows; rows && !rows->owner) rows->owner = 0;
}

const RowSharding* StatePlacement::rows_of(const std::string& parameter) const {
  const auto placed = placed_.find(parameter);
  return placed != placed_.end() && placed->second.rows ? &*placed->second.rows : nullptr;
}

bool StatePlacement::divides_weights(const std::string& parameter) const {
  const RowSharding* rows = rows_of(parameter);
  return rows != nullptr && rows->divides_weights;
}

bool StatePlacement::is_sliced(const std::string& parameter) const {
  const auto slices = slices_.find(parameter);
  return slices != slices_.end() && !slices->second.empty();
}

std::vector<StatePart> StatePlacement::copies_of(const std::string& name, int stage) const {
  const bool is_entry = !placed_.contains(name);
  const std::string parameter = is_entry ? name.substr(0, name.rfind('@')) : name;
  const bool has_its_shape = !is_entry || has_shape_of_parameter(name);
  const RowSharding* rows = is_entry || divides_weights(name) ? rows_of(parameter) : nullptr;
  std::vector<StatePart> parts;
  for (int replica = 0; replica < mesh_.replicas; ++replica) {
    for (int tensor = 0; tensor < mesh_.tensor; ++tensor) {
      StatePart part{mesh_.rank({replica, stage, tensor})};
      if (is_sliced(parameter) && has_its_shape) part.slice = slices_.at(parameter).at(tensor);
      if (rows != nullptr && rows->owner && rows->owner != replica) {
        // A replica needs a weight's empty shard, to drop whatever it has held before.
        if (is_entry) continue;
        part.rows = {0, 0};
      } else if (rows != nullptr && !rows->owner && has_its_shape) {
        part.rows = rows->rows_of(replica, mesh_.replicas,
                                  rows_in(part.slice, placed_.at(parameter).sizes));
      }
      parts.push_back(std::move(part));
    }
  }
  return parts;
}

TiledState StatePlacement::tiles_of(const std::string& name, int stage, int replica) const {
  TiledState tiled{name, {}, copies_of(name, stage)};
  auto placed = placed_.find(name);
  if (placed == placed_.end()) placed = placed_.find(name.substr(0, name.rfind('@')));
  if (placed != placed_.end()) tiled.sizes = placed->second.sizes;
  std::erase_if(tiled.parts, [](const StatePart& part) { return part.rows == ir::Range(0, 0); });
  const int first = mesh_.coordinate(tiled.parts.at(0).rank).replica;
  const bool is_in_one_replica = first == mesh_.coordinate(tiled.parts.back().rank).replica;
  std::erase_if(tiled.parts, [&](const StatePart& part) {
    const DeviceMesh::Coordinate at = mesh_.coordinate(part.rank);
    return (!part.slice && at.tensor > 0) ||
           (!part.rows && !is_in_one_replica && at.replica != replica);
  });
  return tiled;
}

}  // namespace tugline
