#include "runtime/serving/export_file.h"

#include <filesystem>

#include "runtime/base/checksum.h"
#include "runtime/base/error.h"
#include "runtime/ir/verifier.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

constexpr std::string_view kExportFormat = "tugline exported model";
constexpr uint32_t kExportVersion = 2;

bool is_consistent(const pb::Decoder& decoder) {
  const pb::Program& program = decoder.program();
  const int cached = decoder.growing_dims_size();
  if (program.feeds_size() != 2 + cached || program.fetches_size() != 1 + cached) return false;
  for (int i = 0; i < cached; ++i) {
    const int dim = decoder.growing_dims(i);
    if (dim < 0 || dim >= program.variables(program.feeds(2 + i)).sizes_size()) return false;
  }
  return true;
}

/// Every byte counts: a field that the format lacks is damage too.
bool is_intact(pb::ExportFile& file, size_t file_bytes) {
  file.DiscardUnknownFields();
  if (file.ByteSizeLong() != file_bytes || file.model().empty()) return false;
  if (file.version() == 1) return file.has_crc32() && file.crc32() == crc32_of(file.model());
  return file.version() == kExportVersion && file.xxh3() == checksum_of(file.model());
}

void check_model(pb::ExportedModel& model, uint32_t version) {
  for (pb::Program* program : programs_of(model)) {
    ir::refuse_python(program->ops());
    ir::check_stored(*program, ir::Inputs::kDeclared);
    program->clear_extensions();
  }
  for (const pb::TensorSpec& input : model.inputs()) parse_dtype(input.dtype());
  auto fits = [&](const pb::Variant& variant) {
    return variant.program().feeds_size() == model.inputs_size() &&
           variant.program().fetches_size() == model.outputs_size();
  };
  auto is_inside = [](const std::filesystem::path& path) {
    return path.is_relative() && std::ranges::count(path, "..") == 0;
  };
  if (model.variants().empty() || !std::ranges::all_of(model.variants(), fits) ||
      (model.has_decoder() && !is_consistent(model.decoder())) ||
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
  if (model.has_decoder()) programs.push_back(model.mutable_decoder()->mutable_program());
  return programs;
}

std::string to_export_file(pb::ExportedModel model) {
  check_model(model, kExportVersion);
  pb::ExportFile file;
  file.set_format(std::string(kExportFormat));
  file.set_version(kExportVersion);
  file.set_model(model.SerializeAsString());
  file.set_xxh3(checksum_of(file.model()));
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
