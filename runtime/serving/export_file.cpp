#include "runtime/serving/export_file.h"

#include <filesystem>
#include <map>

#include "runtime/base/checksum.h"
#include "runtime/base/error.h"
#include "runtime/ir/traits.h"
#include "runtime/ir/verifier.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

constexpr std::string_view kExportFormat = "tugline exported model";
constexpr uint32_t kExportVersion = 3;

bool has_fitting_variants(const pb::ExportedModel& model) {
  for (const pb::TensorSpec& input : model.inputs()) parse_dtype(input.dtype());
  return !model.inputs().empty() && !model.outputs().empty() && !model.variants().empty() &&
         std::ranges::all_of(model.variants(), [&](const pb::Variant& variant) {
           return variant.program().feeds_size() == model.inputs_size() &&
                  variant.program().fetches_size() == model.outputs_size();
         });
}

bool is_consistent(const pb::Decoder& decoder, int encoded) {
  const pb::Program& program = decoder.program();
  const int cached = decoder.growing_dims_size();
  const int given = decoder.is_paged() ? 3 : 2 + encoded;
  if (program.feeds_size() != given + cached || program.fetches_size() != 1 + cached ||
      (decoder.is_paged() && cached + encoded > 0) || decoder.max_step() < 0) {
    return false;
  }
  for (int i = 0; i < cached; ++i) {
    const int dim = decoder.growing_dims(i);
    if (dim < -1 || dim >= program.variables(program.feeds(given + i)).sizes_size()) return false;
  }
  return true;
}

/// Without the version, one changed bit would turn it into another that is valid.
uint64_t checksum_with_version(const pb::ExportFile& file) {
  return checksum_of(file.model()) + (file.version() > 2 ? file.version() : 0);
}

/// Every byte counts: a field that the format lacks is damage too.
bool is_intact(pb::ExportFile& file, size_t file_bytes) {
  file.DiscardUnknownFields();
  if (file.ByteSizeLong() != file_bytes || file.model().empty()) return false;
  if (file.version() == 1) return file.has_crc32() && file.crc32() == crc32_of(file.model());
  return file.version() > 1 && file.xxh3() == checksum_with_version(file);
}

/// A rank's passes emit these ops, and trust their arguments.
bool is_frozen_op(const pb::Op& op) {
  return op.type() == ir::kDequantizeOp || op.type() == ir::kPackedMatmulOp;
}

void check_quantized_weights(pb::ExportedModel& model) {
  std::map<std::string_view, const pb::QuantizedWeight*> listed;
  auto require = [](bool holds, std::string_view name, const char* complaint) {
    if (!holds) throw Error(pb::Failure::CONFIG, "the quantised weight '", name, "' ", complaint);
  };
  for (const pb::QuantizedWeight& weight : model.quantized_weights()) {
    require(listed.emplace(weight.name(), &weight).second, weight.name(), "is listed twice");
    require(weight.format() != pb::QuantizedWeight::UNKNOWN &&
                pb::QuantizedWeight::Format_IsValid(weight.format()),
            weight.name(), "has an unknown format");
  }
  auto unread = listed;
  for (const pb::Program* program : programs_of(model)) {
    for (const pb::Variable& variable : program->variables()) {
      if (!is_persistent(variable) || !listed.contains(variable.name())) continue;
      const at::ScalarType dtype = parse_dtype(variable.dtype());
      require((dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16) &&
                  (variable.sizes_size() == 2 || variable.sizes_size() == 3) &&
                  std::ranges::count(variable.sizes(), 0) == 0,
              variable.name(), "is not a matrix of floats");
      unread.erase(variable.name());
    }
  }
  for (const auto& [name, weight] : unread)
    require(false, name, "is not one of the model's weights");
}

void check_model(pb::ExportedModel& model, uint32_t version) {
  for (pb::Program* program : programs_of(model)) {
    ir::refuse_python(program->ops());
    ir::check_stored(*program, ir::Inputs::kDeclared);
    program->clear_extensions();
    if (std::ranges::any_of(program->ops(), is_frozen_op))
      throw Error(pb::Failure::CONFIG, "it has ops that no export has");
  }
  check_quantized_weights(model);
  auto fits = [&](const pb::Decoder& decoder) {
    return is_consistent(decoder, model.encoder().outputs_size());
  };
  auto is_inside = [](const std::filesystem::path& path) {
    return path.is_relative() && std::ranges::count(path, "..") == 0;
  };
  if (!has_fitting_variants(model) || !std::ranges::all_of(model.decoders(), fits) ||
      (model.has_encoder() &&
       (model.decoders().empty() || !has_fitting_variants(model.encoder()))) ||
      !std::ranges::all_of(model.weight_files(), is_inside) ||
      model.weight_checksums_size() != (version == 1 ? 0 : model.weight_files_size())) {
    throw Error(pb::Failure::CONFIG, "its contents are not a valid model");
  }
}

}  // namespace

std::vector<pb::Program*> programs_of(pb::ExportedModel& model) {
  std::vector<pb::Program*> programs;
  for (pb::Variant& variant : *model.mutable_variants())
    programs.push_back(variant.mutable_program());
  for (pb::Decoder& decoder : *model.mutable_decoders())
    programs.push_back(decoder.mutable_program());
  for (int i = 0; i < model.encoder().variants_size(); ++i)
    programs.push_back(model.mutable_encoder()->mutable_variants(i)->mutable_program());
  return programs;
}

std::string to_export_file(pb::ExportedModel model) {
  check_model(model, kExportVersion);
  pb::ExportFile file;
  file.set_format(std::string(kExportFormat));
  file.set_version(kExportVersion);
  file.set_model(model.SerializeAsString());
  file.set_xxh3(checksum_with_version(file));
  return file.SerializeAsString();
}

pb::ExportedModel from_export_file(const std::string& bytes) {
  pb::ExportFile file;
  // The format comes first, after its tag and length.
  if (bytes.find(kExportFormat) != 2)
    throw Error(pb::Failure::CONFIG, "it was not written by tugline.export");
  const bool parses = file.ParseFromString(bytes);
  if (file.version() > kExportVersion) {
    throw Error(pb::Failure::CONFIG, "it has format version ", file.version(),
                ", and this tugline reads up to ", kExportVersion, "; upgrade it");
  }
  pb::ExportedModel model;
  if (!parses || !is_intact(file, bytes.size()) || !model.ParseFromString(file.model())) {
    throw Error(pb::Failure::CONFIG, "it is cut short or damaged");
  }
  check_model(model, file.version());
  return model;
}

}  // namespace tugline
