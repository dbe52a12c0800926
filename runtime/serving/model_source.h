#pragma once

#include <filesystem>

#include "messages/export.pb.h"
#include "runtime/program/program.h"

/// Where a served model and its weights come from. All throw CONFIG errors.
namespace tugline {

pb::ExportedModel read_exported(const std::filesystem::path& folder);

/// The forward ops of a captured program, for the sizes that it was captured with.
pb::ExportedModel as_exported(const Program& program);

/// It may share the scope's memory.
at::Tensor weight_from(const Scope& scope, const pb::WantedWeight& wanted);

}  // namespace tugline
