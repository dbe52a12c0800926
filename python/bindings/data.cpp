// Binds the parsers of runtime/data, and the source through which C++ pulls from a Python reader.

#include <pybind11/numpy.h>

#include <span>
#include <system_error>

#include "python/bindings/messages.h"
#include "python/bindings/module.h"
#include "runtime/base/error.h"
#include "runtime/data/arrow_columns.h"
#include "runtime/data/dates.h"
#include "runtime/data/example_cache.h"
#include "runtime/data/example_sample.h"
#include "runtime/data/text_formats.h"

namespace tugline {
namespace {

/// Carries a `tugline.DataError` through C++. Its `Failure` alone still has the message.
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

/// Takes the GIL only to advance the iterator, which releases it while it reads and parses.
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
    if (error.matches(py::module_::import("tugline._base.errors").attr("DataError")))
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
                 .missing = fields["missing"].cast<Names>(),
                 .item_separator = fields["item_separator"].cast<char>(),
                 .zero_is_padding = fields["zero_is_padding"].cast<bool>(),
                 .absent_is_zero = fields["absent_is_zero"].cast<bool>()};
  for (const py::handle column : fields["columns"]) {
    rules.columns.push_back({.name = column["name"].cast<std::string>(),
                             .is_label = column["is_label"].cast<bool>(),
                             .is_weight = column["is_weight"].cast<bool>(),
                             .slot = column["slot"].cast<int>(),
                             .dense_width = column["dense_width"].cast<int>(),
                             .dense_at = column["dense_at"].cast<int>(),
                             .separator = column["separator"].cast<std::string>(),
                             .key_rule = column["key_rule"].cast<KeyRule>()});
  }
  return rules;
}

/// The result is valid as long as `array` lives.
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

py::object remark_to_python(const std::optional<Diagnostic>& remark) {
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

/// Python then sees an `OSError`.
template <class Work>
void writing(const Work& work) {
  try {
    without_gil(work);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

void bind_stores(py::module_& module) {
  py::class_<ExampleCache, std::shared_ptr<ExampleCache>>(module, "ExampleCache")
      .def(py::init<int>())
      .def("add",
           [](ExampleCache& self, const Examples& chunk) { writing([&] { self.add(chunk); }); })
      .def("finish", [](ExampleCache& self) { writing([&] { self.finish(); }); })
      .def("source", &ExampleCache::source);
  py::class_<ExampleSample>(module, "ExampleSample")
      .def(py::init<size_t, size_t>())
      .def("add", &ExampleSample::add, ReleasesGil())
      .def("examples", &ExampleSample::examples, py::return_value_policy::copy);
  py::class_<HoldOut>(module, "HoldOut")
      .def(py::init<double>())
      .def("take_from", &HoldOut::take_from, ReleasesGil());
}

void bind_parsers(py::module_& module) {
  py::enum_<KeyRule>(module, "KeyRule")
      .value("LITERAL", KeyRule::kLiteral)
      .value("VERBATIM", KeyRule::kVerbatim)
      .value("BY_VALUE", KeyRule::kByValue);
  py::class_<RowRules>(module, "RowRules")
      .def(py::init(&to_row_rules))
      .def("set_notation", [](RowRules& self, size_t column, const std::string& decimal,
                              const std::string& date_order) {
        // An empty string gives 0.
        self.columns.at(column).notation = {decimal[0], date_order[0]};
      });
  py::class_<ParsedRows>(module, "ParsedRows")
      .def_readonly("examples", &ParsedRows::examples)
      .def_readonly("bad_rows", &ParsedRows::bad_rows)
      .def_readonly("is_fatal", &ParsedRows::is_fatal)
      .def_property_readonly(
          "signs",
          [](const ParsedRows& self) {
            const auto columns = std::ssize(self.signs) / kSigns;
            return py::array_t<uint32_t>({columns, py::ssize_t{kSigns}}, self.signs.data());
          })
      .def_property_readonly(
          "first_fault", [](const ParsedRows& self) { return remark_to_python(self.first_fault); })
      .def_property_readonly("first_warning", [](const ParsedRows& self) {
        return remark_to_python(self.first_warning);
      });
  module.def("parse_libsvm", &parse_libsvm, ReleasesGil());
  module.def("parse_libffm", &parse_libffm, ReleasesGil());
  module.def("parse_multislot", &parse_multislot, ReleasesGil());
  module.def("parse_slots", &parse_slots, ReleasesGil());
  module.def("parse_columns",
             [](const py::list& cells, size_t rows, bool is_csv, const RowRules& rules) {
               std::vector<ArrowColumn> columns;
               for (const py::handle column : cells) columns.push_back(to_arrow_column(column));
               TUGLINE_CHECK(columns.size() == rules.columns.size(), "a column has no rule");
               return without_gil([&] { return parse_columns(columns, rows, is_csv, rules); });
             });
  module.def("count_lines", &count_lines);
}

/// These let `tugline init` inspect single cells.
void bind_cells(py::module_& module) {
  module.def("canonical_label", [](std::string_view text) {
    std::string buffer;
    return std::string(canonical_label(trimmed(text), buffer));
  });
  module.def("numbers_in", [](const Names& texts, char decimal) {
    Notation notation{decimal};
    py::array_t<double> numbers(std::ssize(texts));
    std::ranges::transform(texts, numbers.mutable_data(), [&](const std::string& text) {
      return number_in(text, notation).value_or(std::numeric_limits<double>::infinity());
    });
    return py::make_tuple(numbers, notation.signs);
  });
  module.def("is_date", [](std::string_view text) {
    Notation notation{.first_in_date = 'd'};
    std::string buffer;
    return to_iso_date(text, notation, buffer);
  });
  module.def("items_of", [](std::string_view text, std::string_view separator) {
    std::vector<std::string_view> items{text};
    if (is_in_brackets(text)) {
      split_bracketed(text, items);
    } else if (!separator.empty()) {
      split_at(text, separator, items);
    }
    return Names(items.begin(), items.end());
  });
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
  bind_stores(module);
  bind_parsers(module);
  bind_cells(module);
}

}  // namespace tugline
