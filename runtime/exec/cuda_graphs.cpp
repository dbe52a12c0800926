#include "runtime/exec/cuda_graphs.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/base/log.h"
#include "runtime/device/device_graph.h"
#include "runtime/ir/traits.h"
#include "runtime/kernels/portable.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/layout.h"

namespace tugline {
namespace {

// A shorter segment would not save enough time to pay for copying its inputs.
constexpr int kShortestSegment = 8;
// The first runs create handles and workspaces and choose algorithms, which capture forbids.
constexpr int kWarmUpRuns = 2;
constexpr size_t kMostCaptures = 16;
// A capture that has been unused for this many runs is evicted.
constexpr uint64_t kRunsUntilStale = 256;
// Results are copied out if they are at most 1/kCopiedPart of the bytes that a segment allocates.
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

bool has_static_address(const pb::Variable& variable) {
  return is_persistent(variable) || variable.kind() == pb::Variable::CONSTANT;
}

/// The efficient kernel keeps its seed on the device under capture, and otherwise on the host.
/// Its backward op looks for it by the same rule.
bool is_efficient_attention_with_dropout(const pb::Op& op, const c10::FunctionSchema& schema) {
  const std::optional<int> dropout = schema.argumentIndexWithName("dropout_p");
  return op.type().find("efficient_attention") != std::string::npos && dropout &&
         !is_literal(op.arguments(*dropout), 0);
}

}  // namespace

CudaGraphContext::CudaGraphContext(GraphCache& graphs, const pb::RankProgram& program)
    : graphs(graphs),
      program(program),
      is_launch_bound(program.is_launch_bound()),
      is_written_late(program.variables_size()) {
  for (const pb::Body& body : program.bodies()) {
    if (std::ranges::count(body.ops(), pb::FORWARD, &pb::Op::role) == body.ops_size()) continue;
    const ir::Graph late(body, program.variables());
    for (int i = 0; i < program.variables_size(); ++i) {
      if (late.is_written(i)) is_written_late[i] = true;
    }
  }
}

bool is_capturable_op(const pb::Op& op, const c10::OperatorHandle& handle,
                      const Variables& variables) {
  if (!has_trait(op, ir::kCapturable) && !is_portable_op(op.type())) return false;
  const bool makes_a_host_scalar = op.type() == "aten::scalar_tensor" &&
                                   std::ranges::none_of(op.arguments(), &pb::Value::has_device);
  if (!op.aliases().empty() || handle.hasTag(at::Tag::data_dependent_output) ||
      has_trait(op, ir::kSyncsWithHost) || makes_a_host_scalar ||
      is_efficient_attention_with_dropout(op, handle.schema())) {
    return false;
  }
  const std::vector<int> used = variables_of(op);
  if (std::ranges::any_of(used, [&](int index) { return variables[index].sparse(); })) return false;
  // Indexing waits for the device only to count a mask.
  if (has_trait(op, ir::kAdvancedIndexing)) {
    return std::ranges::none_of(op.arguments(1).list().items(), [&](const pb::Value& item) {
      const std::string& dtype = variables[item.variable()].dtype();
      return item.has_variable() && (dtype == "bool" || dtype == "uint8");
    });
  }
  return !handle.hasTag(at::Tag::dynamic_output_shape);
}

std::vector<std::pair<int, int>> segments_to_capture(const Ops& ops,
                                                     const std::vector<bool>& is_capturable,
                                                     const Variables& variables,
                                                     const CudaGraphContext& context) {
  std::vector<std::pair<int, int>> segments;
  std::set<int> made_inside;
  // A graph may read a copy of an input. The copy sees no later write, and no memory around it.
  auto suits = [&](const pb::Op& op) {
    return std::ranges::all_of(inputs_of(op), [&](int input) {
      const int storage = variables[input].storage();
      if (made_inside.contains(storage)) return true;
      if (has_static_address(variables[storage])) return !ir::reshapes_in_place(op);
      const bool is_written = op.role() == pb::BACKWARD ? context.is_written_late[input]
                                                        : context.program.is_written(input);
      return !is_written && !has_trait(op, ir::kAddressesByOffset);
    });
  };
  auto computes = [&](const pb::Op& op) {
    return !op.writes().empty() || std::ranges::any_of(outputs_of(op), [&](int output) {
      return variables[output].storage() == output;
    });
  };
  // A graph's random ops must draw at rising offsets, and recomputed ops go back to earlier ones.
  int last_draw = 0;
  for (int begin = 0, end = 0; end <= ops.size(); ++end) {
    const int draw = end < ops.size() ? std::abs(ops[end].random_ordinal()) : 0;
    if (end < ops.size() && is_capturable[end] && suits(ops[end]) &&
        (draw == 0 || draw > last_draw)) {
      last_draw = std::max(last_draw, draw);
      for (const int output : outputs_of(ops[end])) made_inside.insert(output);
      continue;
    }
    // Views launch nothing, and torch warns of an empty graph.
    if (end - begin >= kShortestSegment &&
        std::any_of(ops.begin() + begin, ops.begin() + end, computes))
      segments.emplace_back(begin, end);
    begin = end + 1;
    last_draw = 0;
    made_inside.clear();
  }
  return segments;
}

struct GraphedSegment::Capture {
  struct Argument {
    Geometry geometry;
    /// The graph reads it from `memory` if that is set, and otherwise at the caller's address.
    const void* address;
    std::optional<size_t> memory;
  };
  struct Result {
    int variable;
    Geometry geometry;
    /// It is in `memory` at `offset`, or else it is a view that starts `offset` bytes after
    /// `input`.
    std::optional<size_t> memory;
    size_t input;
    int64_t offset;
  };

  struct Memory {
    c10::Storage storage;
    /// Each replay gives the caller a copy of it.
    bool is_copied;
  };

  explicit Capture(CudaGraphContext& context) : context(context) {}
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() {
    for (const Memory& memory : memories)
      context.captured_memory.erase(memory.storage.unsafeGetStorageImpl());
  }

  size_t keep(const c10::Storage& storage, bool is_copied) {
    auto known = std::ranges::find_if(
        memories, [&](const Memory& other) { return other.storage.is_alias_of(storage); });
    if (known == memories.end()) known = memories.insert(known, {storage, false});
    known->is_copied |= is_copied;
    context.captured_memory.insert(storage.unsafeGetStorageImpl());
    return known - memories.begin();
  }

  bool is_free() const {
    return std::ranges::all_of(memories, [](const Memory& each) { return each.storage.unique(); });
  }

  CudaGraphContext& context;
  std::shared_ptr<DeviceGraph> graph;
  std::vector<Memory> memories;
  /// An entry is empty for an undefined tensor, which some kernels return and their backward ops
  /// take.
  std::vector<std::optional<Argument>> given;
  std::vector<Result> made;
  uint64_t last_run = 0;
};

GraphedSegment::GraphedSegment(const Ops& ops, std::pair<int, int> segment,
                               const std::set<int>& freed, const Variables& variables,
                               const std::vector<Slot>& slots, CudaGraphContext& context)
    : context_(context) {
  std::set<int> seen;
  for (int i = segment.first; i < segment.second; ++i) {
    for (const int input : inputs_of(ops[i])) {
      if (seen.insert(input).second)
        inputs_.push_back(
            {slots[input], has_static_address(variables[variables[input].storage()])});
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
  copies_results_ = kCopiedPart * result_bytes <= all_bytes;
  context_.graphs.add_owner(this, [this] { captures_.clear(); });
}

GraphedSegment::~GraphedSegment() { context_.graphs.remove_owner(this); }

bool GraphedSegment::run(Frame& frame, uint64_t seed, const RunOps& run_ops) {
  ++runs_;
  // A number on the host would be frozen into the graph.
  auto is_usable = [&](const Input& input) {
    const at::Tensor& tensor = input.slot.in(frame);
    return !tensor.defined() || is_dense_on_device(tensor);
  };
  if (has_failed_ || !std::ranges::all_of(inputs_, is_usable)) return false;
  const auto found = std::ranges::find_if(
      captures_, [&](const Capture& each) { return each.is_free() && fits(each, frame); });
  if (found != captures_.end()) {
    captures_.splice(captures_.begin(), captures_, found);
  } else {
    if (!repeats(frame) || !context_.graphs.may_record() || !make_room()) return false;
    try {
      capture(frame, run_ops);
    } catch (const std::exception& error) {
      log::line(log::Level::kInfo, log::kNoRank, "cuda graphs",
                "capture failed: ", brief_message(error));
      has_failed_ = to_failure(error).kind() != pb::Failure::CANCELLED;
      return false;
    }
  }
  return launch(captures_.front(), frame, seed);
}

bool GraphedSegment::has_fixed_address(const Input& input, const at::Tensor& tensor) const {
  return input.is_static ||
         context_.captured_memory.contains(tensor.storage().unsafeGetStorageImpl());
}

bool GraphedSegment::fits(const Capture& capture, Frame& frame) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const at::Tensor& tensor = inputs_[i].slot.in(frame);
    const std::optional<Capture::Argument>& given = capture.given[i];
    if (tensor.defined() != given.has_value()) return false;
    if (!given) continue;
    const bool is_in_reach = given->memory ? !has_fixed_address(inputs_[i], tensor)
                                           : tensor.const_data_ptr() == given->address;
    if (!is_in_reach || Geometry(tensor) != given->geometry) return false;
  }
  return true;
}

bool GraphedSegment::repeats(Frame& frame) {
  std::vector<int64_t> sizes;
  for (const Input& input : inputs_)
    std::ranges::copy(input.slot.in(frame).sizes(), std::back_inserter(sizes));
  repeats_ = runs_ > 1 && sizes == last_sizes_ ? repeats_ + 1 : 0;
  last_sizes_ = std::move(sizes);
  return repeats_ >= kWarmUpRuns;
}

bool GraphedSegment::make_room() {
  while (!captures_.empty() && captures_.back().last_run + kRunsUntilStale < runs_)
    captures_.pop_back();
  return captures_.size() < kMostCaptures;
}

void GraphedSegment::capture(Frame& frame, const RunOps& run_ops) {
  std::list<Capture> pending;
  Capture& capture = pending.emplace_back(context_);
  Frame scratch = frame;
  for (const Input& input : inputs_) {
    at::Tensor& tensor = input.slot.in(scratch);
    std::optional<Capture::Argument>& given = capture.given.emplace_back();
    if (!tensor.defined()) continue;
    given = {Geometry(tensor), tensor.const_data_ptr(), {}};
    if (has_fixed_address(input, tensor)) continue;
    tensor = copy_with_layout(tensor);
    given->memory = capture.keep(tensor.storage(), false);
  }
  capture.graph =
      context_.graphs.record(copies_results_, [&](DeviceGraph& graph) { run_ops(graph, scratch); });

  for (const int variable : made_) {
    const at::Tensor& tensor = scratch[variable];
    if (!tensor.defined()) continue;
    TUGLINE_CHECK(is_dense_on_device(tensor), "a result is a ", tensor.toString());
    auto& made = capture.made.emplace_back(
        Capture::Result{variable, Geometry(tensor), {}, 0, tensor.storage_offset()});
    const auto viewed = std::ranges::find_if(inputs_, [&](const Input& input) {
      const at::Tensor& given = input.slot.in(frame);
      return given.defined() && tensor.is_alias_of(given);
    });
    if (viewed == inputs_.end()) {
      const bool is_fetched = context_.program.is_fetched(variable);
      made.memory = capture.keep(tensor.storage(), copies_results_ || is_fetched);
    } else {
      made.input = viewed - inputs_.begin();
      const at::Tensor& base = viewed->slot.in(frame);
      made.offset = tensor.storage_offset() * tensor.element_size() -
                    base.storage_offset() * base.element_size();
    }
  }
  captures_.splice(captures_.begin(), pending);
}

bool GraphedSegment::launch(Capture& capture, Frame& frame, uint64_t seed) {
  auto all_of = [](const c10::Storage& memory) { return bytes_in(memory, 0, memory.nbytes()); };
  std::vector<c10::Storage> results;
  results.reserve(capture.memories.size());
  try {
    for (const auto& [storage, is_copied] : capture.memories)
      results.push_back(is_copied ? at::empty_like(all_of(storage)).storage() : storage);
  } catch (const c10::OutOfMemoryError&) {
    context_.graphs.drop_all();
    return false;
  }
  capture.last_run = runs_;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const std::optional<Capture::Argument>& given = capture.given[i];
    if (!given || !given->memory) continue;
    copy_memory(inputs_[i].slot.in(frame),
                given->geometry.on(capture.memories[*given->memory].storage, 0));
  }
  capture.graph->replay(seed);
  for (size_t i = 0; i < results.size(); ++i) {
    const auto& [storage, is_copied] = capture.memories[i];
    if (is_copied) copy_memory(all_of(storage), all_of(results[i]));
  }
  for (const Capture::Result& made : capture.made) {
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
