#pragma once

#include <string>

#include "messages/export.pb.h"

/// The file program.pb of an exported folder. Both throw CONFIG errors.
namespace tugline {

inline constexpr const char* kExportFileName = "program.pb";
/// A quantised weight's scales are in the file of its values, under its name and this.
inline constexpr const char* kScalesSuffix = "@scales";

/// It refuses Python ops, and names no libraries, so that opening a model loads no code.
std::string to_export_file(pb::ExportedModel model);
pb::ExportedModel from_export_file(const std::string& bytes);

/// All of its programs: the variants', the decoders', and then the encoder's.
std::vector<pb::Program*> programs_of(pb::ExportedModel& model);

}  // namespace tugline
