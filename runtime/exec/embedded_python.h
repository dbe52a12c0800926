#pragma once

#include <string>

#include "messages/program.pb.h"

/// Embeds the caller's Python in a process that started without one. It is loaded at run time, and
/// only if an op needs it. It is never shut down. One thread at a time may call these functions.
namespace tugline {

/// Makes a node on another host use this Python in place of the caller's. The caller's `sys.path`
/// is appended to this Python's.
void prefer_python(const std::string& executable, const std::string& library);

/// Makes libpython's symbols available to later libraries. Returns whether it could.
bool link_python(const pb::Extensions& extensions);

/// Starts the interpreter if need be, and leaves the GIL released. Throws a CAPTURE error.
void import_in_python(const pb::Extensions& extensions, const std::string& module);

}  // namespace tugline
