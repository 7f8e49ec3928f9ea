// kvq._native: the compiler's C interface, and DLPack. _native.pyi has the
// types.

#include "kvq/Compiler/kvq.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <memory>
#include <vector>

namespace nb = nanobind;

namespace {

/// A name and the bytes.
using Program = std::pair<nb::bytes, nb::bytes>;
using Options = std::map<std::string, nb::bytes>;

/// It keeps the exporter's memory alive.
struct DLPackArray {
  nb::ndarray<nb::ro> array;
  bool writable;
};

} // namespace

/// A diagnostic may quote a program that is not UTF-8.
static nb::object decode(const char *text) {
  return nb::bytes(text).attr("decode")("utf-8", "replace");
}

static KvqProgram viewOf(const Program &program) {
  return {program.first.c_str(), program.second.c_str(), program.second.size()};
}

template <typename Call>
static nb::tuple runWithoutGil(Call call) {
  std::unique_ptr<const KvqResult, decltype(&kvqFreeResult)> result(
      nullptr, kvqFreeResult);
  {
    const nb::gil_scoped_release release;
    result.reset(call());
  }
  nb::list diagnostics;
  for (size_t i = 0; i < result->diagnosticCount; ++i) {
    const KvqDiagnostic &d = result->diagnostics[i];
    diagnostics.append(nb::make_tuple(static_cast<int>(d.severity),
                                      decode(d.message), decode(d.file), d.line,
                                      d.column));
  }
  return nb::make_tuple(result->succeeded != 0, decode(result->text),
                        decode(result->log), diagnostics);
}

static nb::tuple compile(const std::optional<Program> &program,
                         const Options &options) {
  const KvqProgram view = program ? viewOf(*program) : KvqProgram{};
  std::vector<KvqOption> pairs;
  pairs.reserve(options.size());
  for (const auto &[name, value] : options)
    pairs.push_back({name.c_str(), value.c_str()});
  return runWithoutGil([&] {
    return kvqCompile(program ? &view : nullptr, pairs.data(), pairs.size());
  });
}

static nb::tuple runPipeline(const Program &program, const nb::bytes &pipeline,
                             bool allowUnregisteredDialects) {
  const KvqProgram view = viewOf(program);
  return runWithoutGil([&] {
    return kvqRunPipeline(&view, pipeline.c_str(), allowUnregisteredDialects);
  });
}

static std::optional<DLPackArray> importArray(nb::handle exporter) {
  // Without conversion, so that a write never goes to a copy.
  if (nb::ndarray<> array; nb::try_cast(exporter, array, /*convert=*/false))
    return DLPackArray{nb::ndarray<nb::ro>(array), true};
  if (nb::ndarray<nb::ro> array;
      nb::try_cast(exporter, array, /*convert=*/false))
    return DLPackArray{array, false};
  return std::nullopt;
}

static void bindArrays(nb::module_ &module) {
  using Self = const DLPackArray &;
  nb::class_<DLPackArray>(module, "DLPackArray")
      .def_ro("writable", &DLPackArray::writable)
      .def_prop_ro(
          "address",
          [](Self s) { return reinterpret_cast<uintptr_t>(s.array.data()); })
      .def_prop_ro("device_type", [](Self s) { return s.array.device_type(); })
      .def_prop_ro("dtype",
                   [](Self s) {
                     const nb::dlpack::dtype type = s.array.dtype();
                     return nb::make_tuple(type.code, type.bits, type.lanes);
                   })
      .def_prop_ro("dimensions", [](Self s) {
        nb::list dimensions;
        for (size_t i = 0; i < s.array.ndim(); ++i)
          dimensions.append(
              nb::make_tuple(s.array.shape(i), s.array.stride(i)));
        return dimensions;
      });
  module.def("import_array", importArray);
}

NB_MODULE(_native, module) {
  module.attr("VERSION") = kvqCompilerVersion();
  module.attr("DIGEST") = kvqCompilerDigest();
  module.def("compile", compile, nb::arg("program").none(), nb::arg("options"));
  module.def("run_pipeline", runPipeline);
  bindArrays(module);
}
