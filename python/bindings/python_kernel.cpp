// Returns the callable that `torch.library.Library.impl` registered, which only the dispatcher
// holds. This is the C++ half of tugline/_base/torch_private, and has a canary test like the rest.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/SafePyObject.h>
#include <c10/util/Type.h>
#include <torch/csrc/PyInterpreter.h>

#include "python/bindings/module.h"
#include "runtime/base/error.h"

namespace tugline {
namespace {

const c10::OperatorKernel* functor_of(const c10::SafeKernelFunction& function);

/// An explicit instantiation may name private members. If torch renames one, the build fails here.
template <auto kernel, auto boxed, auto functor>
struct FunctorAccess {
  friend const c10::OperatorKernel* functor_of(const c10::SafeKernelFunction& function) {
    return (function.*kernel.*boxed.*functor).get();
  }
};
template struct FunctorAccess<&c10::SafeKernelFunction::kernel_,
                              &c10::KernelFunction::boxed_kernel_func_,
                              &c10::BoxedKernel::functor_>;

/// The leading members of torch's class of this name, which no header declares.
struct PythonKernelHolder : c10::OperatorKernel {
  c10::SafePyObject callable;
  c10::DispatchKey key;
  bool with_keyset;
};

py::object python_kernel(const std::string& name, const std::string& overload,
                         const std::string& key_name) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  const c10::DispatchKey key = c10::parseDispatchKey(key_name);
  if (!op.hasComputedKernelForDispatchKey(key)) return py::none();
  const c10::SafeKernelFunction function = op.getComputedKernelForDispatchKey(key);
  const c10::OperatorKernel* functor = functor_of(function);
  if (functor == nullptr ||
      c10::demangle(typeid(*functor).name()) != "torch::impl::dispatch::PythonKernelHolder") {
    return py::none();
  }
  const auto* holder = reinterpret_cast<const PythonKernelHolder*>(functor);
  // The interpreter's address proves the layout before any pointer in it is followed.
  if (&holder->callable.pyinterpreter() != getPyInterpreter()) {
    throw Error(pb::Failure::CAPTURE, "this torch stores Python kernels in a layout that tugline ",
                "does not know; define ", name, " with torch.library.custom_op");
  }
  return py::make_tuple(py::handle(holder->callable.ptr(getPyInterpreter())), holder->with_keyset);
}

}  // namespace

void bind_python_kernel(py::module_& module) { module.def("python_kernel", &python_kernel); }

}  // namespace tugline
