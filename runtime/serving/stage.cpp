#include "runtime/serving/stage.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include "runtime/device/gpu.h"
#include "runtime/freezing/freeze.h"
#include "runtime/node/post.h"
#include "runtime/program/executor.h"
#include "runtime/program/frees.h"
#include "runtime/serving/desk.h"
#include "runtime/serving/export_weights.h"
#include "runtime/serving/graph.h"
#include "runtime/serving/sampling.h"
#include "runtime/tensor/buffer_pool.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

// Long enough to keep the buffers of a size that comes back now and then.
constexpr uint64_t kLapsBetweenTrims = 64;

ParcelPtr to_parcel(const Lap& lap) {
  const std::string bytes = lap.waybill.SerializeAsString();
  ParcelPtr parcel = make_parcel({at::empty({std::ssize(bytes)}, at::kByte)});
  std::ranges::copy(bytes, parcel->tensors[0].mutable_data_ptr<uint8_t>());
  parcel->tensors.insert(parcel->tensors.end(), lap.tensors.begin(), lap.tensors.end());
  return parcel;
}

Lap to_lap(const Parcel& parcel) {
  const at::Tensor& bytes = parcel.tensors.at(0);
  Lap lap{{}, {parcel.tensors.begin() + 1, parcel.tensors.end()}};
  TUGLINE_CHECK(
      lap.waybill.ParseFromArray(bytes.const_data_ptr(), static_cast<int>(bytes.nbytes())),
      "a waybill does not parse");
  return lap;
}

std::vector<at::Tensor> empty_cache_of(const pb::StagePlan::Part& part) {
  const pb::RankProgram& program = part.program();
  std::vector<at::Tensor> cache;
  int feed = program.feeds_size() - part.growing_dims_size();
  for (const int dim : part.growing_dims()) {
    const pb::Variable& variable = program.variables(program.feeds(feed++));
    std::vector<int64_t> sizes(variable.sizes().begin(), variable.sizes().end());
    sizes.at(dim) = 0;
    cache.push_back(at::empty(sizes, parse_dtype(variable.dtype())));
  }
  return cache;
}

class Stage final : public Scopes {
 public:
  Stage(pb::StagePlan plan, const Parcel& given, StageSetting setting)
      : setting_(std::move(setting)),
        ring_id_(plan.ring_id()),
        answers_(plan.answers()),
        is_last_(plan.is_last()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (!plan.folder().empty()) read_weights(plan, state_);
    for (int i = 0; i < std::ssize(given.tensors); ++i)
      state_[plan.weights(i).name()] = copy_with_layout(given.tensors[i]);
    std::vector<pb::RankProgram> programs;
    for (pb::StagePlan::Part& part : *plan.mutable_parts()) {
      parts_.push_back({nullptr, empty_cache_of(part), part.sends_whole_storages()});
      programs.push_back(std::move(*part.mutable_program()));
    }
    const Gpu* gpu = setting_.gpu;
    const c10::Device device = gpu != nullptr ? gpu->device() : c10::kCPU;
    // Its kernels and layouts are the CPU's.
    if (gpu == nullptr) freeze(programs, state_);
    for (auto& [name, weight] : state_) weight = moved_to(device, weight);
    for (size_t i = 0; i < parts_.size(); ++i) {
      parts_[i].executor =
          std::make_unique<Executor>(with_frees(std::move(programs[i])), state_, device,
                                     gpu != nullptr ? gpu->graphs() : nullptr);
    }
    // What was freed on the way has sizes that no call will ask for.
    setting_.pool.trim();
    setting_.pool.trim();
  }

  void receive(int64_t task, int64_t /*peer*/, int scope, const Parcel& parcel) override {
    Lap lap = to_lap(parcel);
    task == kServingTail ? finish_lap(visits_[scope], std::move(lap))
                         : static_cast<void>(visits_[scope].lap = std::move(lap));
  }

  bool has_ops(int64_t task, int /*scope*/) const override {
    return is_stage(task) || task == kServingCond;
  }

  void run(int64_t /*task*/, int scope) override {
    Visit& visit = visits_.at(scope);
    pb::Waybill& waybill = visit.lap.waybill;
    if (waybill.is_farewell()) visit.cache.clear();
    if (!waybill.is_farewell() && !waybill.has_failure()) {
      if (const auto failure = setting_.group.run(ring_id_, [&] { compute(visit); }))
        fail(visit.lap, *failure);
    }
    if (is_last_) conclude(visit.lap);
    if (is_last_ && setting_.desk) finish_lap(visit, visit.lap);
    if (++laps_ % kLapsBetweenTrims == 0) setting_.pool.trim();
  }

  bool condition(int64_t /*task*/, int scope) override {
    Visit& visit = visits_[scope];
    std::optional<Lap> next = setting_.desk->next_lap(scope, std::exchange(visit.back, {}));
    if (!next) return false;
    visit.lap = std::move(*next);
    visit.lap.waybill.set_number(++numbers_);
    return true;
  }

  ParcelPtr pack(int64_t task, int64_t /*peer*/, int scope) const override {
    const Lap& lap = visits_.at(scope).lap;
    ParcelPtr parcel = to_parcel(lap);
    parcel->whole_storages = is_stage(task) && parts_.at(lap.waybill.part()).sends_whole_storages;
    // Rank 0's own stage gets the same tensors, and may write to them.
    parcel->may_change = task == kServingCond;
    return parcel;
  }

  void release(int64_t task, int scope) override {
    if (is_stage(task)) visits_.at(scope).lap.tensors.clear();
    if (task == kServingCond) setting_.desk->vacate(scope);
  }

 private:
  struct Part {
    std::unique_ptr<Executor> executor;
    std::vector<at::Tensor> empty_cache;
    bool sends_whole_storages;
  };

  struct Visit {
    /// As it comes to this stage, and then as it leaves.
    Lap lap;
    std::vector<at::Tensor> cache;
    /// On rank 0: what the ranks of the last stage have made of it.
    std::optional<Lap> back;
  };

  void compute(Visit& visit) {
    const pb::Waybill& waybill = visit.lap.waybill;
    const Part& part = parts_.at(waybill.part());
    std::vector<at::Tensor>& tensors = visit.lap.tensors;
    // Later stages get on the host only what belongs there.
    if (setting_.gpu != nullptr && setting_.group.is_of_first_stage(setting_.rank))
      tensors = setting_.gpu->upload(tensors);
    std::vector<at::Tensor> cache = std::exchange(visit.cache, {});
    std::ranges::copy(waybill.index() == 0 ? part.empty_cache : cache, std::back_inserter(tensors));
    tensors = part.executor->run_once(tensors, RandomStream(0, waybill.number(), 0), setting_.stop);
    visit.cache.assign(tensors.end() - std::ssize(part.empty_cache), tensors.end());
    tensors.resize(tensors.size() - visit.cache.size());
  }

  void fail(Lap& lap, pb::Failure failure) const {
    if (failure.kind() == pb::Failure::OP)
      failure.set_message(cat("rank ", setting_.rank, ": ", failure.message()));
    // A guard has found that the inputs are not of the kind that was exported.
    if (failure.kind() == pb::Failure::CAPTURE) failure.set_kind(pb::Failure::CONFIG);
    failure.set_rank(setting_.rank);
    *lap.waybill.mutable_failure() = std::move(failure);
    lap.tensors.clear();
  }

  /// Leaves only what rank 0 needs.
  void conclude(Lap& lap) const {
    if (!answers_) lap.tensors.clear();
    if (lap.tensors.empty()) return;
    try {
      const bool samples = lap.waybill.has_sampling();
      if (samples) lap.tensors = {lap.tensors.at(lap.waybill.logits())};
      if (setting_.gpu != nullptr) lap.tensors = setting_.gpu->to_host(lap.tensors, setting_.stop);
      if (!samples) return;
      lap.tensors = {at::scalar_tensor(
          choose_token(lap.tensors[0], lap.waybill.sampling(), lap.waybill.index()), at::kLong)};
    } catch (const std::exception& error) {
      fail(lap, to_failure(error));
    }
  }

  /// One of the ranks has the tensors, and any may have failed.
  static void finish_lap(Visit& visit, Lap lap) {
    const bool is_news = lap.waybill.has_failure() || !lap.tensors.empty();
    if (!visit.back || (is_news && !visit.back->waybill.has_failure())) visit.back = std::move(lap);
  }

  StageSetting setting_;
  int ring_id_;
  bool answers_;
  bool is_last_;
  State state_;
  std::vector<Part> parts_;
  std::unordered_map<int, Visit> visits_;
  uint64_t laps_ = 0;
  uint64_t numbers_ = 0;
};

}  // namespace

std::unique_ptr<Scopes> make_stage(const std::string& plan, const Parcel& given,
                                   StageSetting setting) {
  return std::make_unique<Stage>(Letter{plan}.as<pb::StagePlan>(), given, std::move(setting));
}

}  // namespace tugline
