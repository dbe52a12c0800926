#include "actors/fleet_executor.h"

#include <ATen/ops/equal.h>
#include <c10/core/InferenceMode.h>

#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/transport/address.h"

namespace tugline {
namespace {

std::unique_ptr<Fleet> make_fleet(const pb::FleetDescriptor& descriptor, JobOptions options) {
  const int listed = descriptor.cluster_info_size();
  std::map<int64_t, std::string> addresses;
  for (const pb::RankInfo& info : descriptor.cluster_info()) {
    if (info.rank() < 0 || info.rank() >= listed ||
        !addresses.emplace(info.rank(), info.ip_port()).second) {
      throw Error(pb::Failure::CONFIG, "cluster_info must list each of the ranks 0 to ", listed - 1,
                  " once, and rank ", info.rank(), " is unknown or repeated");
    }
    if (listed > 1 && info.ip_port().empty()) {
      throw Error(pb::Failure::CONFIG, "rank ", info.rank(),
                  " has no ip_port; only a lone rank 0 needs none");
    }
  }
  if (descriptor.cur_rank() < 0 || descriptor.cur_rank() >= std::max(listed, 1)) {
    throw Error(pb::Failure::CONFIG, "cur_rank is ", descriptor.cur_rank(),
                ", which cluster_info does not list");
  }
  if (listed > 0 && options.ranks != 0 && options.ranks != listed) {
    throw Error(pb::Failure::CONFIG, "ranks is ", options.ranks, ", and cluster_info lists ",
                listed);
  }
  if (listed > 0) options.ranks = listed;
  if (listed <= 1) return make_local_fleet(std::move(options));
  options.address = addresses[0];
  options.ranks_are_callers = true;
  Address::parse(options.address).resolve();
  return make_peer_fleet(static_cast<int>(descriptor.cur_rank()), std::move(options));
}

/// State is found by name, so two models in one graph would silently train one set of weights.
void refuse_conflicting_state(const std::vector<Program>& programs) {
  NamedTensors first;
  for (const Program& program : programs) {
    for (const auto& [name, tensor] : program.initial_state()) {
      const at::Tensor& known = first.try_emplace(name, tensor).first->second;
      if (known.is_same(tensor) || (known.dtype() == tensor.dtype() && at::equal(known, tensor)))
        continue;
      throw Error(pb::Failure::CONFIG, "two programs have different values for '", name,
                  "'; state is joined by name, so give one a prefix");
    }
  }
}

}  // namespace

pb::CarrierSpec carrier_spec(int num_micro_batches, const std::vector<TaskNode>& task_nodes,
                             const std::map<int64_t, int>& task_id_to_rank,
                             const std::vector<std::string>& root_variables) {
  if (task_nodes.empty()) throw Error(pb::Failure::CONFIG, "task_nodes is empty");
  pb::CarrierSpec spec;
  spec.set_micro_steps(num_micro_batches);
  for (const TaskNode& node : task_nodes) *spec.add_tasks() = node.spec();
  for (const auto& [id, rank] : task_id_to_rank) {
    pb::TaskRank& entry = *spec.add_task_ranks();
    entry.set_id(id);
    entry.set_rank(rank);
  }
  spec.mutable_root_variables()->Assign(root_variables.begin(), root_variables.end());
  return spec;
}

namespace {

std::optional<int> gpu_at(c10::Device place) {
  if (place.is_cpu()) return std::nullopt;
  if (!place.is_cuda())
    throw Error(pb::Failure::CONFIG, "place is ", place, "; tugline runs on cpu and cuda");
  const int index = std::max<int>(place.index(), 0);
  require_gpu(index);
  return index;
}

}  // namespace

FleetExecutor::FleetExecutor(const pb::FleetDescriptor& descriptor, JobOptions options)
    : fleet_(make_fleet(descriptor, std::move(options))) {}

Fleet& FleetExecutor::fleet() const {
  if (!fleet_) throw Error(pb::Failure::CONFIG, "the executor is closed");
  return *fleet_;
}

void FleetExecutor::init(const std::string& carrier_id, const std::optional<Program>& program,
                         const std::shared_ptr<Scope>& scope, c10::Device place,
                         int num_micro_batches, const std::vector<TaskNode>& task_nodes,
                         const std::map<int64_t, int>& task_id_to_rank,
                         const std::vector<std::string>& inference_root_scope_vars,
                         const std::vector<std::shared_ptr<Scope>>& micro_scope_list) {
  std::vector<Program> programs;
  for (const TaskNode& node : task_nodes)
    programs.insert(programs.end(), node.programs().begin(), node.programs().end());

  Layouts layouts = fleet().init(carrier_id, [&] {
    if (!scope || std::ranges::count(micro_scope_list, nullptr) > 0)
      throw Error(pb::Failure::CONFIG, "a scope is null");
    fleet().set_device(gpu_at(place));
    if (!micro_scope_list.empty() && std::ssize(micro_scope_list) != num_micro_batches) {
      throw Error(pb::Failure::CONFIG, "micro_scope_list has ", micro_scope_list.size(),
                  " scopes for ", num_micro_batches, " micro-batches");
    }
    refuse_conflicting_state(programs);
    return carrier_spec(num_micro_batches, task_nodes, task_id_to_rank, inference_root_scope_vars);
  });
  if (program) program->initialise(*scope);
  for (const Program& own : programs) own.initialise(*scope);
  callers_.insert_or_assign(carrier_id,
                            Caller(scope, micro_scope_list, num_micro_batches, std::move(layouts)));
}

std::vector<std::vector<at::Tensor>> FleetExecutor::run(const std::string& carrier_id,
                                                        const std::vector<NamedTensors>& feed,
                                                        const std::vector<std::string>& fetch) {
  const c10::InferenceMode ordinary_tensors(false);
  Fleet& ranks = fleet();
  const auto caller = callers_.find(carrier_id);
  auto refusal = [&] {
    return Error(pb::Failure::CONFIG, "there is no carrier '", carrier_id, "'; call init first");
  };
  if (callers_.empty()) throw refusal();
  const BundlePtr values = ranks.run(carrier_id, [&] {
    if (caller == callers_.end()) throw refusal();
    return Fleet::Run{caller->second, caller->second.feeds(feed), caller->second.fetches(fetch)};
  });
  return caller->second.collect(fetch, *values);
}

std::vector<pb::Join> FleetExecutor::nodes() const {
  const Job* job = fleet().job();
  return job == nullptr ? std::vector<pb::Join>() : job->nodes();
}

void FleetExecutor::begin_trace(const std::string& path) {
  Job* job = fleet().job();
  if (callers_.empty())
    throw Error(pb::Failure::CONFIG, "there is nothing to trace; call init first");
  if (job != nullptr) job->begin_trace(path);
}

void FleetExecutor::end_trace() {
  if (fleet_ && fleet_->job() != nullptr) fleet_->job()->end_trace();
}

void FleetExecutor::close() {
  fleet_.reset();
  callers_.clear();
}

}  // namespace tugline
