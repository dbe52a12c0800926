#include "python/bindings/errors.h"

#include <c10/util/Exception.h>

#include "python/bindings/messages.h"
#include "runtime/base/descriptor_limit.h"
#include "runtime/base/error.h"

namespace tugline {
namespace {

namespace py = pybind11;

void raise_in_python(const pb::Failure& failure) {
  const py::object error =
      py::module_::import("tugline._base.errors")
          .attr("from_failure")(pb::Failure::Kind_Name(failure.kind()), to_text(failure.message()),
                                failure.rank(), to_text(failure.host()));
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
}

}  // namespace

void translate_errors() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      raise_in_python(error.failure());
    } catch (const c10::Error& error) {
      raise_in_python(to_failure(error));
    } catch (const std::runtime_error& error) {
      if (!with_descriptor_limit(error.what())) throw;
      raise_in_python(to_failure(error));
    }
  });
}

}  // namespace tugline
