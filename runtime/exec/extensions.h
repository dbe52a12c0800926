#pragma once

#include <string>

#include "messages/program.pb.h"

namespace tugline {

/// Loads the libraries that may define `op_type`, which the dispatcher lacks. Throws a CAPTURE
/// error if it fails.
void load_extensions(const pb::Extensions& extensions, const std::string& op_type);

}  // namespace tugline
