#pragma once

#include <string>

namespace torch {
class Library;
}

/// Programs are captured on the CPU, so they hold some ops that a GPU lacks, or for which it
/// refuses what the CPU accepts. Each has a portable op that runs on any device, with no host
/// synchronisation.
namespace tugline {

/// Returns the name of the portable op with the same schema, or null if none is needed.
const char* portable_op(const std::string& op_type);
bool is_portable_op(const std::string& op_type);

void define_portable_ops(torch::Library& library);

}  // namespace tugline
