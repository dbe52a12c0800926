#include "runtime/serving/signature.h"

#include <ATen/ops/tensor.h>

#include <map>

#include "runtime/base/error.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/tensor_meta.h"

namespace tugline {
namespace {

bool holds_offsets(const pb::TensorSpec& spec) { return spec.offsets() != pb::TensorSpec::NONE; }

class InputBinder {
 public:
  explicit InputBinder(const pb::ExportedModel& model)
      : model_(model), feeds_(model.inputs_size()) {}

  BoundInputs bind(const TensorBundle& given) && {
    for (size_t i = 0; i < given.tensors.size(); ++i) take(given.metas.at(i), given.tensors[i]);
    for (const pb::TensorMeta& label : given.metas) take_offsets(label);
    for (int i = 0; i < model_.inputs_size(); ++i) check(model_.inputs(i), feeds_[i]);
    BoundInputs bound{.variant = choose_variant(), .feeds = std::move(feeds_), .output_labels = {}};
    for (const pb::TensorSpec& output : model_.outputs()) {
      pb::TensorMeta& label = bound.output_labels.emplace_back();
      for (const pb::TensorMeta& input : given.metas) {
        if (!input.lod().empty() && have_same_rows(model_.inputs(index_of(input.name())), output))
          *label.mutable_lod() = input.lod();
      }
      label.set_name(output.name());
    }
    return bound;
  }

 private:
  struct DynamicDim {
    int64_t size;
    std::string input;
  };

  static bool have_same_rows(const pb::TensorSpec& input, const pb::TensorSpec& output) {
    return !output.sizes().empty() && output.sizes(0).has_free() &&
           output.sizes(0).free() == input.sizes(0).free();
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... problem) const {
    std::string expected;
    for (const pb::TensorSpec& input : model_.inputs())
      expected += cat(expected.empty() ? "'" : ", '", input.name(), "' (", describe(input), ")");
    throw Error(pb::Failure::CONFIG, problem..., "; the model takes ", expected);
  }

  int index_of(const std::string& name) const {
    const auto found = std::ranges::find(model_.inputs(), name, &pb::TensorSpec::name);
    return found == model_.inputs().end() ? -1 : static_cast<int>(found - model_.inputs().begin());
  }

  void take(const pb::TensorMeta& label, const at::Tensor& tensor) {
    const int index = index_of(label.name());
    if (index < 0) refuse("there is no input '", label.name(), "'");
    if (feeds_[index].defined()) refuse("the input '", label.name(), "' is given twice");
    check_meta(label, tensor);
    feeds_[index] = tensor;
  }

  /// Fills missing offset inputs from a LoD. It prefers those that are named after the LoD's input.
  void take_offsets(const pb::TensorMeta& label) {
    std::vector<int> open;
    for (const bool must_be_own : {true, false}) {
      for (int i = 0; i < model_.inputs_size() && !label.lod().empty(); ++i) {
        const pb::TensorSpec& spec = model_.inputs(i);
        if (!feeds_[i].defined() && holds_offsets(spec) &&
            (!must_be_own || spec.name().starts_with(label.name() + "_"))) {
          open.push_back(i);
        }
      }
      if (!open.empty()) break;
    }
    if (open.empty()) return;
    if (std::ssize(open) != label.lod_size()) {
      refuse("the LoD of '", label.name(), "' has ", label.lod_size(), " levels, and ", open.size(),
             " are expected");
    }
    for (int level = 0; level < label.lod_size(); ++level) {
      const auto& offsets = label.lod(level).offsets();
      const pb::TensorSpec& spec = model_.inputs(open[level]);
      const size_t count = offsets.size() - (spec.offsets() == pb::TensorSpec::WITHOUT_END ? 1 : 0);
      feeds_[open[level]] = at::tensor(c10::IntArrayRef(offsets.data(), count), at::kLong)
                                .to(parse_dtype(spec.dtype()));
    }
  }

  void check(const pb::TensorSpec& spec, const at::Tensor& tensor) {
    if (!tensor.defined()) {
      refuse("the input '", spec.name(), "' is missing",
             holds_offsets(spec) ? ", and no LoD stands for it" : "");
    }
    bool fits =
        dtype_name(tensor.scalar_type()) == spec.dtype() && tensor.dim() == spec.sizes_size();
    for (int dim = 0; fits && dim < spec.sizes_size(); ++dim)
      fits = spec.sizes(dim).has_free() || spec.sizes(dim).fixed() == tensor.size(dim);
    if (!fits) {
      throw Error(pb::Failure::CONFIG, "the input '", spec.name(), "' must be ", describe(spec),
                  ", and is ", dtype_name(tensor.scalar_type()), " ", tensor.sizes());
    }
    for (int dim = 0; dim < spec.sizes_size(); ++dim) {
      if (!spec.sizes(dim).has_free()) continue;
      const std::string& name = spec.sizes(dim).free();
      const DynamicDim& known =
          sizes_.try_emplace(name, DynamicDim{tensor.size(dim), spec.name()}).first->second;
      if (known.size == tensor.size(dim)) continue;
      refuse("the size '", name, "' is ", known.size, " in '", known.input, "' and ",
             tensor.size(dim), " in '", spec.name(), "'");
    }
  }

  /// Empty if the variant admits the sizes.
  std::string mismatch(const pb::Variant& variant) const {
    for (const auto& [name, known] : sizes_) {
      const auto range = std::ranges::find(variant.ranges(), name, &pb::SizeRange::free);
      const bool has_range = range != variant.ranges().end();
      const int64_t least = has_range ? range->least() : 1;
      const bool is_small = known.size < least;
      if (!is_small && (!has_range || !range->has_most() || known.size <= range->most())) continue;
      return cat("the size '", name, "' of '", known.input, "' is ", known.size,
                 ", and must be at ", is_small ? "least " : "most ",
                 is_small ? least : range->most());
    }
    return "";
  }

  int choose_variant() const {
    std::string problem;
    for (int i = 0; i < model_.variants_size(); ++i) {
      problem = mismatch(model_.variants(i));
      if (problem.empty()) return i;
    }
    refuse(problem);
  }

  const pb::ExportedModel& model_;
  std::vector<at::Tensor> feeds_;
  std::map<std::string, DynamicDim> sizes_;
};

}  // namespace

BoundInputs bind_inputs(const pb::ExportedModel& model, const TensorBundle& given) {
  return InputBinder(model).bind(given);
}

std::string describe(const pb::TensorSpec& spec) {
  std::string sizes;
  for (const pb::Size& size : spec.sizes()) {
    if (!sizes.empty()) sizes += ", ";
    sizes += size.has_fixed() ? cat(size.fixed()) : size.has_free() ? size.free() : "?";
  }
  return cat(spec.dtype(), " [", sizes, "]");
}

}  // namespace tugline
