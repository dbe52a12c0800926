#include "runtime/exec/embedded_python.h"

#include <dlfcn.h>

#include <array>
#include <memory>
#include <optional>

#include "runtime/base/error.h"

namespace tugline {
namespace {

// Only functions of Python's stable ABI are used, so one build serves every version.
struct Object;

template <class Signature>
Signature* python(const char* name) {
  void* function = dlsym(RTLD_DEFAULT, name);
  if (function == nullptr) throw Error(pb::Failure::CAPTURE, "libpython lacks ", name);
  return reinterpret_cast<Signature*>(function);
}

using Owned = std::unique_ptr<Object, void (*)(Object*)>;

Owned own(Object* object) { return {object, python<void(Object*)>("Py_DecRef")}; }

class HeldGil {
 public:
  HeldGil() : state_(python<int()>("PyGILState_Ensure")()) {}
  HeldGil(const HeldGil&) = delete;
  HeldGil& operator=(const HeldGil&) = delete;
  ~HeldGil() { release_(state_); }

 private:
  void (*release_)(int) = python<void(int)>("PyGILState_Release");
  int state_;
};

std::optional<pb::Extensions> preferred_python;

void start_interpreter(const pb::Extensions& extensions) {
  // From this name Python finds its library and its virtual environment. It is never freed.
  const wchar_t* program = python<wchar_t*(const char*, size_t*)>("Py_DecodeLocale")(
      preferred_python.value_or(extensions).python_executable().c_str(), nullptr);
  python<void(const wchar_t*)>("Py_SetProgramName")(program);
  python<void(int)>("Py_InitializeEx")(/*install_signal_handlers=*/0);
  // A node ends without flushing.
  python<int(const char*)>("PyRun_SimpleString")(
      "import sys; sys.stdout and sys.stdout.reconfigure(line_buffering=True)");

  const Owned path =
      own(preferred_python ? python<Object*(Object*)>("PySequence_List")(
                                 python<Object*(const char*)>("PySys_GetObject")("path"))
                           : python<Object*(ssize_t)>("PyList_New")(0));
  for (const std::string& folder : extensions.python_path()) {
    const Owned entry =
        own(python<Object*(const char*)>("PyUnicode_DecodeFSDefault")(folder.c_str()));
    python<int(Object*, Object*)>("PyList_Append")(path.get(), entry.get());
  }
  python<int(const char*, Object*)>("PySys_SetObject")("path", path.get());
}

std::string take_error() {
  Object* kind = nullptr;
  Object* value = nullptr;
  Object* traceback = nullptr;
  python<void(Object**, Object**, Object**)>("PyErr_Fetch")(&kind, &value, &traceback);
  const std::array parts{own(kind), own(value), own(traceback)};
  const Owned text = own(python<Object*(Object*)>("PyObject_Repr")(value));
  const auto utf8 = python<const char*(Object*, ssize_t*)>("PyUnicode_AsUTF8AndSize");
  const char* characters = text ? utf8(text.get(), nullptr) : nullptr;
  return characters != nullptr ? characters : "an error that cannot be shown";
}

}  // namespace

void prefer_python(const std::string& executable, const std::string& library) {
  preferred_python.emplace().set_python_executable(executable);
  preferred_python->set_python_library(library);
}

bool link_python(const pb::Extensions& extensions) {
  const std::string library = preferred_python.value_or(extensions).python_library();
  return dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr ||
         (!library.empty() && dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr);
}

void import_in_python(const pb::Extensions& extensions, const std::string& module) {
  if (!link_python(extensions)) {
    throw Error(pb::Failure::CAPTURE,
                "a node needs Python as a shared library to run a callback, and cannot load '",
                preferred_python.value_or(extensions).python_library(),
                "'; install it (libpython3.N on Debian), or split so that the op is on stage 0");
  }
  if (python<int()>("Py_IsInitialized")() == 0) {
    start_interpreter(extensions);
    python<void*()>("PyEval_SaveThread")();
  }
  const HeldGil gil;
  if (!own(python<Object*(const char*)>("PyImport_ImportModule")(module.c_str()))) {
    throw Error(pb::Failure::CAPTURE, "the node's Python cannot import ", module, ": ",
                take_error());
  }
}

}  // namespace tugline
