#include "runtime/program/replay.h"

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/kernels/portable.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/layout.h"
#include "runtime/tensor/parcel.h"

namespace tugline {
namespace {

// A shorter stretch would not win back the copies of its inputs.
constexpr int kShortestStretch = 8;
// The first runs make handles and workspaces and choose algorithms, which a recording may not.
constexpr int kWarmUpRuns = 2;
constexpr size_t kMostRecordings = 16;
// After so many runs without it, a recording gives way to a new one.
constexpr uint64_t kRunsUntilStale = 256;

/// A tensor without its memory.
struct Geometry {
  explicit Geometry(const at::Tensor& tensor)
      : dtype(tensor.dtype()),
        sizes(tensor.sizes()),
        strides(tensor.strides()),
        is_conj(tensor.is_conj()),
        is_neg(tensor.is_neg()) {}

  bool operator==(const Geometry&) const = default;

  at::Tensor on(const c10::Storage& memory, int64_t offset) const {
    at::Tensor view = view_of_memory(memory, dtype, sizes, strides, offset);
    view._set_conj(is_conj);
    view._set_neg(is_neg);
    return view;
  }

  caffe2::TypeMeta dtype;
  c10::DimVector sizes;
  c10::DimVector strides;
  bool is_conj;
  bool is_neg;
};

bool is_dense_on_device(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_cpu() && tensor.layout() == c10::kStrided;
}

bool stays_in_place(const pb::Variable& variable) {
  return is_persistent(variable) || variable.kind() == pb::Variable::CONSTANT;
}

}  // namespace

bool can_be_recorded(const pb::Op& op, const c10::OperatorHandle& handle,
                     const Variables& variables) {
  const std::string& name = handle.schema().name();
  // The others of ours read numbers from the host, or talk to other ranks.
  if (!name.starts_with("aten::") && !is_portable_twin(name) && name != "tugline::add_product_") {
    return false;
  }
  // A random op has another seed each time. These read sizes or errors back, and have no tag.
  constexpr std::array kWaitForTheDevice{"ctc_loss",          "_linalg_",       "linalg_eig",
                                         "linalg_matrix_exp", "histc",          "bincount",
                                         "masked_scatter",    "_embedding_bag", "embedding_renorm"};
  const bool fills_from_a_tensor =
      name.find("masked_fill") != std::string::npos && handle.schema().overload_name() == "Tensor";
  if (op.random_ordinal() != 0 || !op.aliases().empty() ||
      handle.hasTag(at::Tag::data_dependent_output) || fills_from_a_tensor ||
      name == "aten::scalar_tensor" ||
      std::ranges::any_of(kWaitForTheDevice,
                          [&](const char* part) { return name.find(part) != std::string::npos; })) {
    return false;
  }
  const std::vector<int> used = variables_of(op);
  if (std::ranges::any_of(used, [&](int index) { return variables[index].sparse(); })) return false;
  // Indexing waits for the device only to count a mask.
  if (name == "aten::index" || name.find("index_put") != std::string::npos) {
    return std::ranges::none_of(op.arguments(1).list().items(), [&](const pb::Value& item) {
      const std::string& dtype = variables[item.variable()].dtype();
      return item.has_variable() && (dtype == "bool" || dtype == "uint8");
    });
  }
  return !handle.hasTag(at::Tag::dynamic_output_shape);
}

std::vector<std::pair<int, int>> stretches_to_replay(const Ops& ops,
                                                     const std::vector<bool>& is_recordable,
                                                     const Variables& variables,
                                                     const ReplaySetting& setting) {
  std::vector<std::pair<int, int>> stretches;
  std::set<int> made_inside;
  // A graph may work on a copy of an input, which shares no later write and has no neighbours.
  auto suits = [&](const pb::Op& op) {
    const bool reshapes = !op.writes().empty() && !outputs_of(op).empty();
    return std::ranges::all_of(inputs_of(op), [&](int input) {
      const int storage = variables[input].storage();
      if (made_inside.contains(storage)) return true;
      if (stays_in_place(variables[storage])) return !reshapes;
      return !setting.written.contains(storage) && !addresses_by_offset(op);
    });
  };
  auto computes = [&](const pb::Op& op) {
    return !op.writes().empty() || std::ranges::any_of(outputs_of(op), [&](int output) {
      return variables[output].storage() == output;
    });
  };
  for (int begin = 0, end = 0; end <= ops.size(); ++end) {
    if (end < ops.size() && is_recordable[end] && suits(ops[end])) {
      for (const int output : outputs_of(ops[end])) made_inside.insert(output);
      continue;
    }
    // Views launch nothing, and torch warns of an empty graph.
    if (end - begin >= kShortestStretch &&
        std::any_of(ops.begin() + begin, ops.begin() + end, computes))
      stretches.emplace_back(begin, end);
    begin = end + 1;
    made_inside.clear();
  }
  return stretches;
}

struct Replay::Recording {
  struct Given {
    Geometry geometry;
    /// Where the graph reads it: at the caller's address, or else in this memory.
    const void* address;
    std::optional<size_t> memory;
  };
  struct Made {
    int variable;
    Geometry geometry;
    /// It lies in this memory at `offset`, or else so many bytes after that input.
    std::optional<size_t> memory;
    size_t input;
    int64_t offset;
  };

  explicit Recording(ReplaySetting& setting) : setting(setting), graph(setting.new_graph()) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    for (const c10::Storage& memory : memories)
      setting.recorded.erase(memory.unsafeGetStorageImpl());
  }

  size_t keep(const c10::Storage& memory) {
    const auto known = std::ranges::find_if(
        memories, [&](const c10::Storage& other) { return other.is_alias_of(memory); });
    if (known != memories.end()) return known - memories.begin();
    setting.recorded.insert(memory.unsafeGetStorageImpl());
    memories.push_back(memory);
    return memories.size() - 1;
  }

  bool is_free() const { return std::ranges::all_of(memories, &c10::Storage::unique); }

  ReplaySetting& setting;
  std::unique_ptr<DeviceGraph> graph;
  std::vector<c10::Storage> memories;
  std::vector<Given> given;
  std::vector<Made> made;
  uint64_t last_run = 0;
};

Replay::Replay(const Ops& ops, std::pair<int, int> stretch, const Variables& variables,
               const std::vector<Slot>& slots, ReplaySetting& setting)
    : setting_(setting) {
  std::set<int> seen;
  for (int i = stretch.first; i < stretch.second; ++i) {
    for (const int input : inputs_of(ops[i])) {
      if (seen.insert(input).second)
        inputs_.push_back({slots[input], stays_in_place(variables[variables[input].storage()])});
    }
    for (const int output : outputs_of(ops[i])) {
      if (seen.insert(output).second) made_.push_back(output);
    }
  }
}

Replay::~Replay() = default;

bool Replay::run(Frame& frame, const std::function<void(Frame&)>& run_ops) {
  ++runs_;
  // A number on the host would be baked in.
  auto is_usable = [&](const Input& input) { return is_dense_on_device(input.slot.in(frame)); };
  if (has_failed_ || !std::ranges::all_of(inputs_, is_usable)) return false;
  const auto found = std::ranges::find_if(
      recordings_, [&](const Recording& each) { return each.is_free() && fits(each, frame); });
  if (found != recordings_.end()) {
    recordings_.splice(recordings_.begin(), recordings_, found);
  } else {
    if (!repeats(frame) || !make_room()) return false;
    try {
      record(frame, run_ops);
    } catch (const std::exception& error) {
      log::line(log::Level::kInfo, log::kNoRank, "replay", "gives up: ", brief_message(error));
      has_failed_ = to_failure(error).kind() != pb::Failure::CANCELLED;
      return false;
    }
  }
  launch(recordings_.front(), frame);
  return true;
}

bool Replay::has_fixed_address(const Input& input, const at::Tensor& tensor) const {
  return input.stays || setting_.recorded.contains(tensor.storage().unsafeGetStorageImpl());
}

bool Replay::fits(const Recording& recording, Frame& frame) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const at::Tensor& tensor = inputs_[i].slot.in(frame);
    const Recording::Given& given = recording.given[i];
    const bool is_in_reach = given.memory ? !has_fixed_address(inputs_[i], tensor)
                                          : tensor.const_data_ptr() == given.address;
    if (!is_in_reach || Geometry(tensor) != given.geometry) return false;
  }
  return true;
}

bool Replay::repeats(Frame& frame) {
  std::vector<int64_t> sizes;
  for (const Input& input : inputs_)
    std::ranges::copy(input.slot.in(frame).sizes(), std::back_inserter(sizes));
  repeats_ = runs_ > 1 && sizes == last_sizes_ ? repeats_ + 1 : 0;
  last_sizes_ = std::move(sizes);
  return repeats_ >= kWarmUpRuns;
}

bool Replay::make_room() {
  while (!recordings_.empty() && recordings_.back().last_run + kRunsUntilStale < runs_)
    recordings_.pop_back();
  return recordings_.size() < kMostRecordings;
}

void Replay::record(Frame& frame, const std::function<void(Frame&)>& run_ops) {
  std::list<Recording> draft;
  Recording& recording = draft.emplace_back(setting_);
  Frame scratch = frame;
  for (const Input& input : inputs_) {
    at::Tensor& tensor = input.slot.in(scratch);
    auto& given = recording.given.emplace_back(
        Recording::Given{Geometry(tensor), tensor.const_data_ptr(), {}});
    if (has_fixed_address(input, tensor)) continue;
    tensor = copy_with_layout(tensor);
    given.memory = recording.keep(tensor.storage());
  }

  recording.graph->begin();
  std::exception_ptr failure;
  try {
    run_ops(scratch);
  } catch (...) {
    failure = std::current_exception();
  }
  recording.graph->end();
  if (failure) std::rethrow_exception(failure);

  for (const int variable : made_) {
    const at::Tensor& tensor = scratch[variable];
    if (!tensor.defined()) continue;
    TUGLINE_CHECK(is_dense_on_device(tensor), "a result is a ", tensor.toString());
    auto& made = recording.made.emplace_back(
        Recording::Made{variable, Geometry(tensor), {}, 0, tensor.storage_offset()});
    const auto viewed = std::ranges::find_if(
        inputs_, [&](const Input& input) { return tensor.is_alias_of(input.slot.in(frame)); });
    if (viewed == inputs_.end()) {
      made.memory = recording.keep(tensor.storage());
    } else {
      made.input = viewed - inputs_.begin();
      const at::Tensor& base = viewed->slot.in(frame);
      made.offset = tensor.storage_offset() * tensor.element_size() -
                    base.storage_offset() * base.element_size();
    }
  }
  recordings_.splice(recordings_.begin(), draft);
}

void Replay::launch(Recording& recording, Frame& frame) {
  recording.last_run = runs_;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Recording::Given& given = recording.given[i];
    if (!given.memory) continue;
    copy_memory(inputs_[i].slot.in(frame), given.geometry.on(recording.memories[*given.memory], 0));
  }
  recording.graph->replay();
  for (const Recording::Made& made : recording.made) {
    if (made.memory) {
      frame[made.variable] = made.geometry.on(recording.memories[*made.memory], made.offset);
      continue;
    }
    const at::Tensor& base = inputs_[made.input].slot.in(frame);
    const int64_t bytes = base.storage_offset() * base.element_size() + made.offset;
    frame[made.variable] = made.geometry.on(
        base.storage(), bytes / static_cast<int64_t>(made.geometry.dtype.itemsize()));
  }
}

}  // namespace tugline
