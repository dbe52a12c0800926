#pragma once

#include <string>

#include "messages/program.pb.h"

/// Brings the caller's Python into a process that began without one. It is found at run time, so
/// that a node which needs none has none. It is never shut down. One thread at a time may call.
namespace tugline {

/// For a node on a host of its own: this Python takes the place of the caller's, and the caller's
/// `sys.path` follows its own.
void prefer_python(const std::string& executable, const std::string& library);

/// Makes libpython's symbols available to later libraries. Returns whether it could.
bool link_python(const pb::Extensions& extensions);

/// Starts the interpreter if need be, and leaves the GIL released. Throws a CAPTURE error.
void import_in_python(const pb::Extensions& extensions, const std::string& module);

}  // namespace tugline
