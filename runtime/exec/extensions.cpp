#include "runtime/exec/extensions.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>

#include <mutex>
#include <optional>

#include "runtime/base/error.h"
#include "runtime/base/forks.h"
#include "runtime/exec/embedded_python.h"
#include "runtime/ir/traits.h"

namespace tugline {
namespace {

bool is_defined(const std::string& op_type) {
  const size_t dot = op_type.find('.');
  const std::string overload = dot == std::string::npos ? "" : op_type.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchema({op_type.substr(0, dot), overload}).has_value();
}

/// Returns the cause if it fails.
std::optional<std::string> load_library(const std::string& path, const pb::Extensions& extensions) {
  if (dlopen(path.c_str(), RTLD_NOW) != nullptr) return std::nullopt;
  std::string cause = dlerror();
  // Many operator libraries are also Python modules, and need Python's symbols.
  if (cause.find("undefined symbol") != std::string::npos && link_python(extensions) &&
      dlopen(path.c_str(), RTLD_NOW) != nullptr) {
    return std::nullopt;
  }
  return cause;
}

}  // namespace

void load_extensions(const pb::Extensions& extensions, const std::string& op_type) {
  static ForkSafeMutex<> mutex;
  const std::scoped_lock lock(mutex);

  if (ir::has_trait(op_type, ir::kPython)) {
    import_in_python(extensions, "tugline._capture.callback");
    // A callback may call any of them, and fails with its own message if one is missing.
    for (const std::string& path : extensions.libraries()) load_library(path, extensions);
    return;
  }

  std::string causes;
  for (const std::string& path : extensions.libraries()) {
    if (const auto cause = load_library(path, extensions)) causes += cat("; ", *cause);
    if (is_defined(op_type)) return;
  }
  throw Error(pb::Failure::CAPTURE,
              "neither libtorch nor a library from torch.ops.load_library defines it", causes);
}

}  // namespace tugline
