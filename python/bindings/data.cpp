// The parsers of runtime/data, and the source through which C++ draws on a Python reader.

#include <pybind11/numpy.h>

#include <span>
#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "runtime/base/error.h"
#include "runtime/data/arrow_columns.h"
#include "runtime/data/text_formats.h"

namespace tugline {
namespace {

/// Carries a `tugline.DataError` through C++. What keeps only its `Failure` keeps the message.
class DataError : public Error {
 public:
  explicit DataError(const py::error_already_set& error)
      : Error(
            pb::Failure::CONFIG,
            py::str(error.value()).attr("encode")("utf-8", "backslashreplace").cast<std::string>()),
        error_(error) {}

  void raise() const { PyErr_SetObject(error_.type().ptr(), error_.value().ptr()); }

 private:
  // It takes the GIL to free itself.
  py::error_already_set error_;
};

/// Takes the GIL only to step the iterator, which gives it up while it reads and parses.
class IteratorSource : public ExampleSource {
 public:
  explicit IteratorSource(py::iterator chunks) : chunks_(std::move(chunks)) {}

  ~IteratorSource() override {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(chunks_.release().ptr());
    PyGILState_Release(state);
  }

  std::optional<Examples> next() override {
    const py::gil_scoped_acquire held;
    const auto chunk = py::reinterpret_steal<py::object>(PyIter_Next(chunks_.ptr()));
    if (chunk) return std::exchange(chunk.cast<Examples&>(), {});
    if (PyErr_Occurred() == nullptr) return std::nullopt;
    const py::error_already_set error;
    if (error.matches(py::module_::import("tugline._errors").attr("DataError")))
      throw DataError(error);
    throw py::error_already_set(error);
  }

 private:
  py::object chunks_;
};

RowRules to_row_rules(const py::dict& fields) {
  RowRules rules{.columns = {},
                 .kept = fields["kept"].cast<std::vector<size_t>>(),
                 .positive = fields["positive"].cast<Names>(),
                 .negative = fields["negative"].cast<Names>(),
                 .zero_is_padding = fields["zero_is_padding"].cast<bool>(),
                 .has_decimal_comma = fields["has_decimal_comma"].cast<bool>(),
                 .absent_is_zero = fields["absent_is_zero"].cast<bool>()};
  for (const py::handle column : fields["columns"]) {
    rules.columns.push_back({.name = column["name"].cast<std::string>(),
                             .is_label = column["is_label"].cast<bool>(),
                             .is_weight = column["is_weight"].cast<bool>(),
                             .slot = column["slot"].cast<int>(),
                             .dense_width = column["dense_width"].cast<int>(),
                             .dense_at = column["dense_at"].cast<int>(),
                             .separator = column["separator"].cast<std::string>()});
  }
  return rules;
}

/// It lives as long as `array` does.
template <class Element>
std::span<const Element> span_of_array(const py::object& array) {
  using Array = py::array_t<Element, py::array::c_style>;
  if (array.is_none()) return {};
  TUGLINE_CHECK(py::isinstance<Array>(array), "a column's buffer has the wrong type");
  const auto typed = py::reinterpret_borrow<Array>(array);
  return {typed.data(), static_cast<size_t>(typed.size())};
}

ArrowColumn to_arrow_column(py::handle cells) {
  const auto bytes = span_of_array<uint8_t>(cells.attr("text"));
  return {.lists = span_of_array<int64_t>(cells.attr("lists")),
          .offsets = span_of_array<int64_t>(cells.attr("offsets")),
          .bytes = {reinterpret_cast<const char*>(bytes.data()), bytes.size()},
          .floats = span_of_array<double>(cells.attr("floats")),
          .is_single = cells.attr("is_single").cast<bool>()};
}

py::object remark_to_python(const std::optional<Remark>& remark) {
  if (!remark) return py::none();
  const py::object column = remark->column ? py::object(to_text(*remark->column)) : py::none();
  return py::make_tuple(remark->row, column, to_text(remark->text));
}

template <class Element>
auto array_getter(std::vector<Element> Examples::*member) {
  return [member](const Examples& self) {
    return py::array_t<Element>(std::ssize(self.*member), (self.*member).data());
  };
}

void bind_examples(py::module_& module) {
  py::class_<Examples>(module, "Examples")
      .def("__len__", &Examples::rows)
      .def_property_readonly("labels", array_getter(&Examples::labels))
      .def_property_readonly("weights", array_getter(&Examples::weights))
      .def_property_readonly("dense", array_getter(&Examples::dense))
      .def_property_readonly("offsets", array_getter(&Examples::offsets))
      .def_property_readonly("keys", array_getter(&Examples::keys))
      .def_property_readonly("ids", [](const Examples& self) {
        py::list ids;
        for (const std::string& id : self.ids) ids.append(to_text(id));
        return ids;
      });
  py::class_<ExampleSource, std::shared_ptr<ExampleSource>>(module, "ExampleSource")
      .def(py::init([](py::iterator chunks) -> std::shared_ptr<ExampleSource> {
        return std::make_shared<IteratorSource>(std::move(chunks));
      }))
      .def("next", &ExampleSource::next, ReleasesGil());
}

void bind_parsers(py::module_& module) {
  py::class_<ParsedRows>(module, "ParsedRows")
      .def_readonly("examples", &ParsedRows::examples)
      .def_readonly("bad_rows", &ParsedRows::bad_rows)
      .def_property_readonly(
          "first_fault", [](const ParsedRows& self) { return remark_to_python(self.first_fault); })
      .def_property_readonly("first_warning", [](const ParsedRows& self) {
        return remark_to_python(self.first_warning);
      });
  for (const auto& [name, parser] :
       {std::pair("parse_libsvm", &parse_libsvm), std::pair("parse_multislot", &parse_multislot),
        std::pair("parse_slots", &parse_slots)}) {
    module.def(name, [parse = parser](std::string_view text, const py::dict& fields) {
      const RowRules rules = to_row_rules(fields);
      return without_gil([&] { return parse(text, rules); });
    });
  }
  module.def("parse_columns",
             [](const py::list& cells, size_t rows, bool is_csv, const py::dict& fields) {
               const RowRules rules = to_row_rules(fields);
               std::vector<ArrowColumn> columns;
               for (const py::handle column : cells) columns.push_back(to_arrow_column(column));
               TUGLINE_CHECK(columns.size() == rules.columns.size(), "a column has no rule");
               return without_gil([&] { return parse_columns(columns, rows, is_csv, rules); });
             });
  module.def("canonical_label",
             [](std::string_view text) { return std::string(canonical_label(trimmed(text))); });
  module.def("count_lines", &count_lines);
}

}  // namespace

void bind_data(py::module_& module) {
  // The latest translator is asked first, so this comes before that of `Error`.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(std::move(thrown));
    } catch (const DataError& error) {
      error.raise();
    }
  });
  bind_examples(module);
  bind_parsers(module);
}

}  // namespace tugline
