#pragma once

#include <string>

namespace tugline {

/// Null, or the operator that does on any device what this one does on the CPU alone. It has the
/// same arguments and results.
const char* portable_twin(const std::string& op_type);

}  // namespace tugline
