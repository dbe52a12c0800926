#include "runtime/serving/export_weights.h"

#include <c10/util/strides.h>

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include "runtime/base/checksum.h"
#include "runtime/base/error.h"
#include "runtime/compiler/passes/casts.h"
#include "runtime/ir/ops.h"
#include "runtime/serving/export_file.h"
#include "runtime/serving/model_source.h"
#include "runtime/tensor/dtype.h"
#include "runtime/tensor/layout.h"
#include "runtime/tensor/safetensors.h"
#include "runtime/tensor/stored.h"

namespace tugline {
namespace {

std::optional<at::ScalarType> half_dtype_of(cpu::Encoding encoding) {
  if (has_scales(encoding)) return std::nullopt;
  return encoding == cpu::Encoding::kFloat16 ? at::kHalf : at::kBFloat16;
}

/// One safetensors file of an export, whose header it has read. An export of version 1 lists no
/// checksum for it.
class WeightFile {
 public:
  WeightFile(std::filesystem::path path, std::optional<pb::FileChecksum> listed)
      : path_(std::move(path)), listed_(std::move(listed)), written_at_(written_at()) {
    std::error_code problem;
    const uintmax_t bytes = file_size(path_, problem);
    if (problem) refuse(problem.message());
    if (listed_ && bytes != listed_->bytes()) {
      refuse(cat("it is ", bytes < listed_->bytes() ? "cut short" : "damaged", ", with ", bytes,
                 " bytes where the export wrote ", listed_->bytes()));
    }
    tensors_ = list_safetensors(path_);
  }

  bool holds(const pb::WantedWeight& weight) const {
    return tensors_.contains(weight.whole().name());
  }

  void verify() const {
    try {
      if (listed_ && checksum_of_file(path_) != listed_->xxh3())
        refuse("it is damaged, for its checksum is not the one that the export wrote");
    } catch (const std::system_error& error) {
      refuse(error.what());
    }
  }

  /// Reads those of the plan's weights that it holds. The checksum comes just before, so that the
  /// file is read from the disk once.
  void read(const pb::StagePlan& plan, const StoredForms& forms, State& state,
            NarrowWeights& narrow) const {
    bool is_verified = false;
    for (const pb::WantedWeight& weight : plan.weights()) {
      if (!holds(weight)) continue;
      if (!std::exchange(is_verified, true)) verify();
      const at::ScalarType dtype = parse_dtype(weight.whole().dtype());
      const auto form = forms.find(weight.whole().name());
      if (form == forms.end() || half_dtype_of(form->second.encoding) == dtype) {
        state[weight.name()] = read_as(dtype, weight);
      } else if (const auto half = half_dtype_of(form->second.encoding)) {
        narrow[weight.name()] = {{read_as(*half, weight), {}, 0}, false, dtype};
      } else {
        narrow[weight.name()] = {read_quantized(weight, form->second), form->second.is_transposed,
                                 dtype};
      }
    }
    if (is_verified && written_at() != written_at_) refuse("it changed while it was being read");
  }

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    throw Error(pb::Failure::CONFIG, "cannot read ", path_.string(), ": ", reason);
  }

  std::filesystem::file_time_type written_at() const {
    std::error_code problem;
    const auto time = last_write_time(path_, problem);
    if (problem) refuse(problem.message());
    return time;
  }

  pb::StoredTensor location_of(const std::string& name, at::ScalarType dtype,
                               c10::IntArrayRef sizes) const {
    const auto found = tensors_.find(name);
    if (found == tensors_.end()) refuse(cat("it lacks '", name, "'"));
    pb::StoredTensor stored = found->second;
    if (stored.stored_dtype() != dtype_name(dtype) || !std::ranges::equal(stored.sizes(), sizes)) {
      throw Error(pb::Failure::CONFIG, "'", name, "' in ", stored.path(), " is ",
                  stored.stored_dtype(), " ",
                  c10::IntArrayRef(stored.sizes().data(), stored.sizes().size()),
                  ", and the program needs ", dtype_name(dtype), " ", sizes);
    }
    stored.set_dtype(stored.stored_dtype());
    const at::DimVector strides = c10::contiguous_strides(sizes);
    stored.mutable_strides()->Assign(strides.begin(), strides.end());
    return stored;
  }

  at::Tensor read_as(at::ScalarType dtype, const pb::WantedWeight& weight) const {
    const pb::Variable& whole = weight.whole();
    pb::StoredTensor stored = location_of(whole.name(), dtype, sizes_of(whole));
    *stored.mutable_strides() = whole.strides();
    if (weight.has_slice()) *stored.mutable_slice() = weight.slice();
    return read_stored(stored);
  }

  EncodedMatrix read_quantized(const pb::WantedWeight& weight, StoredForm form) const {
    const std::string& name = weight.whole().name();
    const bool is_int4 = form.encoding == cpu::Encoding::kInt4;
    std::vector<int64_t> sizes = sizes_of(weight.whole()).vec();
    const auto last = std::ssize(sizes) - 1;
    if (form.is_transposed) std::swap(sizes.at(last - 1), sizes.at(last));
    EncodedMatrix matrix{{}, {}, sizes.back()};
    if (is_int4) sizes.back() -= matrix.depth / 2;
    matrix.values = read_stored(location_of(name, is_int4 ? at::kByte : at::kChar, sizes));
    sizes.back() = cpu::ceil_div(matrix.depth, cpu::kGroupDepth);
    matrix.scales =
        read_stored(location_of(name + kScalesSuffix, is_int4 ? at::kHalf : at::kBFloat16, sizes));
    if (!weight.has_slice()) return matrix;
    std::vector<std::pair<int64_t, int64_t>> ranges;
    for (const pb::Slice::Range& range : weight.slice().ranges())
      ranges.emplace_back(range.begin(), range.end());
    const int64_t dim = weight.slice().dim();
    return matrix.slice(form.is_transposed && dim >= last - 1 ? 2 * last - 1 - dim : dim, ranges);
  }

  std::filesystem::path path_;
  std::optional<pb::FileChecksum> listed_;
  std::filesystem::file_time_type written_at_;
  std::map<std::string, pb::StoredTensor> tensors_;
};

/// Exports are compared by checksum, because each host may have exported the model for itself.
std::vector<WeightFile> weight_files_of(const pb::StagePlan& plan, const pb::ExportedModel& model) {
  const std::filesystem::path folder = plan.folder();
  if (!std::ranges::equal(model.weight_checksums(), plan.weight_checksums(), {},
                          &pb::FileChecksum::xxh3, &pb::FileChecksum::xxh3)) {
    throw Error(pb::Failure::CONFIG, folder.string(),
                " holds other weights than the export that rank 0 has read; give every rank a "
                "copy of one export");
  }
  std::vector<WeightFile> files;
  files.reserve(model.weight_files_size());
  for (int i = 0; i < model.weight_files_size(); ++i) {
    files.emplace_back(
        folder / model.weight_files(i),
        model.weight_checksums().empty() ? std::nullopt : std::optional(model.weight_checksums(i)));
  }
  return files;
}

}  // namespace

int64_t StoredForm::bytes_of(int64_t elements) const {
  return elements * bits_of(encoding) / 8 +
         (has_scales(encoding) ? elements / cpu::kGroupDepth * 2 : 0);
}

StoredForms stored_forms_of(pb::ExportedModel& model) {
  using enum cpu::Encoding;
  StoredForms forms;
  for (const pb::QuantizedWeight& weight : model.quantized_weights()) {
    const cpu::Encoding encoding = weight.format() == pb::QuantizedWeight::INT4   ? kInt4
                                   : weight.format() == pb::QuantizedWeight::INT8 ? kInt8
                                                                                  : kBfloat16;
    forms[weight.name()] = {encoding, weight.is_transposed()};
  }
  for (const pb::Program* program : programs_of(model)) {
    for (const pb::Variable& variable : program->variables()) {
      if (!is_persistent(variable) || !is_half(variable)) continue;
      forms.emplace(variable.name(),
                    StoredForm{variable.dtype() == "float16" ? kFloat16 : kBfloat16});
    }
  }
  return forms;
}

NarrowWeights read_weights(const pb::StagePlan& plan, State& state) {
  pb::ExportedModel model = read_exported(plan.folder());
  const std::vector<WeightFile> files = weight_files_of(plan, model);
  for (const pb::WantedWeight& weight : plan.weights()) {
    if (std::ranges::any_of(files, [&](const WeightFile& file) { return file.holds(weight); }))
      continue;
    // Damage to a header can hide a name, and only a checksum tells whose header it is.
    std::ranges::for_each(files, &WeightFile::verify);
    throw Error(pb::Failure::CONFIG, "the weights of ", plan.folder(), " lack '",
                weight.whole().name(), "'");
  }
  const StoredForms forms = stored_forms_of(model);
  NarrowWeights narrow;
  for (const WeightFile& file : files) file.read(plan, forms, state, narrow);
  return narrow;
}

}  // namespace tugline
