#include "runtime/exec/replay.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <array>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/compiler/cost/cost.h"
#include "runtime/device/device_graph.h"
#include "runtime/kernels/matmul_kernel.h"
#include "runtime/kernels/portable.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

// A shorter stretch would not win back the copies of its inputs.
constexpr int kShortestStretch = 8;
// The first runs make handles and workspaces and choose algorithms, which a recording may not.
constexpr int kWarmUpRuns = 2;
constexpr size_t kMostRecordings = 16;
// After so many runs without it, a recording gives way to a new one.
constexpr uint64_t kRunsUntilStale = 256;
// The host takes about this long for an op, in a bad case. Views count as ops.
constexpr double kLaunchSeconds = 8e-6;
// Results are copied out if they are at most one in so many of the bytes that a stretch makes.
constexpr int64_t kCopiedPart = 4;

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

/// The efficient kernel keeps its seed on the device if it is recorded and else on the host, and
/// its backward op looks for it by the same rule.
bool is_efficient_attention_with_dropout(const pb::Op& op, const c10::FunctionSchema& schema) {
  const std::optional<int> dropout = schema.argumentIndexWithName("dropout_p");
  return op.type().find("efficient_attention") != std::string::npos && dropout &&
         !is_literal(op.arguments(*dropout), 0);
}

}  // namespace

ReplaySetting::ReplaySetting(GraphCache& graphs, const pb::RankProgram& program) : graphs(graphs) {
  double seconds = 0;
  int ops = 0;
  for (const pb::Body& body : program.bodies()) {
    add_written_storages(body.ops(), program.variables(), written);
    auto is_forward = [](const pb::Op& op) { return op.role() == pb::FORWARD; };
    if (!std::ranges::all_of(body.ops(), is_forward))
      add_written_storages(body.ops(), program.variables(), written_late);
    seconds += ops_seconds(body.ops(), program.variables(), Processor::kGpu);
    ops += body.ops_size();
  }
  is_launch_bound = seconds < ops * kLaunchSeconds;
  for (const int fetch : program.fetches()) fetched.insert(program.variables(fetch).storage());
}

bool can_be_recorded(const pb::Op& op, const c10::OperatorHandle& handle,
                     const Variables& variables) {
  const std::string& name = handle.schema().name();
  // The others of ours read numbers from the host, or talk to other ranks.
  if (!name.starts_with("aten::") && !is_portable_twin(name) && !is_our_product(name) &&
      name != "tugline_gpu::elementwise") {
    return false;
  }
  // These read sizes or errors back, and have no tag.
  constexpr std::array kWaitForTheDevice{"ctc_loss",          "_linalg_",       "linalg_eig",
                                         "linalg_matrix_exp", "histc",          "bincount",
                                         "masked_scatter",    "_embedding_bag", "embedding_renorm"};
  const bool fills_from_a_tensor =
      name.find("masked_fill") != std::string::npos && handle.schema().overload_name() == "Tensor";
  const bool makes_a_host_scalar =
      name == "aten::scalar_tensor" && std::ranges::none_of(op.arguments(), &pb::Value::has_device);
  if (!op.aliases().empty() || handle.hasTag(at::Tag::data_dependent_output) ||
      fills_from_a_tensor || makes_a_host_scalar ||
      is_efficient_attention_with_dropout(op, handle.schema()) ||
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
      const auto& written = op.role() == pb::BACKWARD ? setting.written_late : setting.written;
      return !written.contains(storage) && !addresses_by_offset(op);
    });
  };
  auto computes = [&](const pb::Op& op) {
    return !op.writes().empty() || std::ranges::any_of(outputs_of(op), [&](int output) {
      return variables[output].storage() == output;
    });
  };
  // A graph's random ops draw at rising offsets, and recomputation goes back.
  int last_draw = 0;
  for (int begin = 0, end = 0; end <= ops.size(); ++end) {
    const int draw = end < ops.size() ? std::abs(ops[end].random_ordinal()) : 0;
    if (end < ops.size() && is_recordable[end] && suits(ops[end]) &&
        (draw == 0 || draw > last_draw)) {
      last_draw = std::max(last_draw, draw);
      for (const int output : outputs_of(ops[end])) made_inside.insert(output);
      continue;
    }
    // Views launch nothing, and torch warns of an empty graph.
    if (end - begin >= kShortestStretch &&
        std::any_of(ops.begin() + begin, ops.begin() + end, computes))
      stretches.emplace_back(begin, end);
    begin = end + 1;
    last_draw = 0;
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

  struct Memory {
    c10::Storage storage;
    /// Each replay gives the caller a copy of it.
    bool is_copied;
  };

  explicit Recording(ReplaySetting& setting) : setting(setting) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    for (const Memory& memory : memories)
      setting.recorded.erase(memory.storage.unsafeGetStorageImpl());
  }

  size_t keep(const c10::Storage& storage, bool is_copied) {
    auto known = std::ranges::find_if(
        memories, [&](const Memory& other) { return other.storage.is_alias_of(storage); });
    if (known == memories.end()) known = memories.insert(known, {storage, false});
    known->is_copied |= is_copied;
    setting.recorded.insert(storage.unsafeGetStorageImpl());
    return known - memories.begin();
  }

  bool is_free() const {
    return std::ranges::all_of(memories, [](const Memory& each) { return each.storage.unique(); });
  }

  ReplaySetting& setting;
  std::shared_ptr<DeviceGraph> graph;
  std::vector<Memory> memories;
  /// None for an undefined tensor, which some kernels return and their backward ops take.
  std::vector<std::optional<Given>> given;
  std::vector<Made> made;
  uint64_t last_run = 0;
};

Replay::Replay(const Ops& ops, std::pair<int, int> stretch, const std::set<int>& freed,
               const Variables& variables, const std::vector<Slot>& slots, ReplaySetting& setting)
    : variables_(variables), setting_(setting) {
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
  std::set<int> results;
  for (const int variable : made_) {
    if (!freed.contains(variable)) results.insert(variables[variable].storage());
  }
  int64_t all_bytes = 0;
  int64_t result_bytes = 0;
  for (const int variable : made_) {
    if (variables[variable].storage() != variable) continue;
    all_bytes += byte_count(variables[variable]);
    if (results.contains(variable)) result_bytes += byte_count(variables[variable]);
  }
  keeps_no_results_ = kCopiedPart * result_bytes <= all_bytes;
  setting_.graphs.add_owner(this, [this] { recordings_.clear(); });
}

Replay::~Replay() { setting_.graphs.remove_owner(this); }

bool Replay::run(Frame& frame, uint64_t seed, const Recorder& run_ops) {
  ++runs_;
  // A number on the host would be baked in.
  auto is_usable = [&](const Input& input) {
    const at::Tensor& tensor = input.slot.in(frame);
    return !tensor.defined() || is_dense_on_device(tensor);
  };
  if (has_failed_ || !std::ranges::all_of(inputs_, is_usable)) return false;
  const auto found = std::ranges::find_if(
      recordings_, [&](const Recording& each) { return each.is_free() && fits(each, frame); });
  if (found != recordings_.end()) {
    recordings_.splice(recordings_.begin(), recordings_, found);
  } else {
    if (!repeats(frame) || !setting_.graphs.may_record() || !make_room()) return false;
    try {
      record(frame, run_ops);
    } catch (const std::exception& error) {
      log::line(log::Level::kInfo, log::kNoRank, "replay", "gives up: ", brief_message(error));
      has_failed_ = to_failure(error).kind() != pb::Failure::CANCELLED;
      return false;
    }
  }
  return launch(recordings_.front(), frame, seed);
}

bool Replay::has_fixed_address(const Input& input, const at::Tensor& tensor) const {
  return input.stays || setting_.recorded.contains(tensor.storage().unsafeGetStorageImpl());
}

bool Replay::fits(const Recording& recording, Frame& frame) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const at::Tensor& tensor = inputs_[i].slot.in(frame);
    const std::optional<Recording::Given>& given = recording.given[i];
    if (tensor.defined() != given.has_value()) return false;
    if (!given) continue;
    const bool is_in_reach = given->memory ? !has_fixed_address(inputs_[i], tensor)
                                           : tensor.const_data_ptr() == given->address;
    if (!is_in_reach || Geometry(tensor) != given->geometry) return false;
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

void Replay::record(Frame& frame, const Recorder& run_ops) {
  std::list<Recording> draft;
  Recording& recording = draft.emplace_back(setting_);
  Frame scratch = frame;
  for (const Input& input : inputs_) {
    at::Tensor& tensor = input.slot.in(scratch);
    std::optional<Recording::Given>& given = recording.given.emplace_back();
    if (!tensor.defined()) continue;
    given = {Geometry(tensor), tensor.const_data_ptr(), {}};
    if (has_fixed_address(input, tensor)) continue;
    tensor = copy_with_layout(tensor);
    given->memory = recording.keep(tensor.storage(), false);
  }
  recording.graph = setting_.graphs.record(keeps_no_results_,
                                           [&](DeviceGraph& graph) { run_ops(graph, scratch); });

  for (const int variable : made_) {
    const at::Tensor& tensor = scratch[variable];
    if (!tensor.defined()) continue;
    TUGLINE_CHECK(is_dense_on_device(tensor), "a result is a ", tensor.toString());
    auto& made = recording.made.emplace_back(
        Recording::Made{variable, Geometry(tensor), {}, 0, tensor.storage_offset()});
    const auto viewed = std::ranges::find_if(inputs_, [&](const Input& input) {
      const at::Tensor& given = input.slot.in(frame);
      return given.defined() && tensor.is_alias_of(given);
    });
    if (viewed == inputs_.end()) {
      const bool is_fetched = setting_.fetched.contains(variables_[variable].storage());
      made.memory = recording.keep(tensor.storage(), keeps_no_results_ || is_fetched);
    } else {
      made.input = viewed - inputs_.begin();
      const at::Tensor& base = viewed->slot.in(frame);
      made.offset = tensor.storage_offset() * tensor.element_size() -
                    base.storage_offset() * base.element_size();
    }
  }
  recordings_.splice(recordings_.begin(), draft);
}

bool Replay::launch(Recording& recording, Frame& frame, uint64_t seed) {
  auto all_of = [](const c10::Storage& memory) { return bytes_in(memory, 0, memory.nbytes()); };
  std::vector<c10::Storage> results;
  results.reserve(recording.memories.size());
  try {
    for (const auto& [storage, is_copied] : recording.memories)
      results.push_back(is_copied ? at::empty_like(all_of(storage)).storage() : storage);
  } catch (const c10::OutOfMemoryError&) {
    setting_.graphs.give_up();
    return false;
  }
  recording.last_run = runs_;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const std::optional<Recording::Given>& given = recording.given[i];
    if (!given || !given->memory) continue;
    copy_memory(inputs_[i].slot.in(frame),
                given->geometry.on(recording.memories[*given->memory].storage, 0));
  }
  recording.graph->replay(seed);
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& [storage, is_copied] = recording.memories[i];
    if (is_copied) copy_memory(all_of(storage), all_of(results[i]));
  }
  for (const Recording::Made& made : recording.made) {
    if (made.memory) {
      frame[made.variable] = made.geometry.on(results[*made.memory], made.offset);
      continue;
    }
    const at::Tensor& base = inputs_[made.input].slot.in(frame);
    const int64_t bytes = base.storage_offset() * base.element_size() + made.offset;
    frame[made.variable] = made.geometry.on(
        base.storage(), bytes / static_cast<int64_t>(made.geometry.dtype.itemsize()));
  }
  return true;
}

}  // namespace tugline
