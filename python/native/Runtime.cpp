// kvq._runtime: the runtime's C interface. _runtime.pyi has the types.

#include "Array.h"
#include "Exchange.h"
#include "Gil.h"
#include "kvq/Bundle/DType.h"
#include "kvq/Bundle/Manifest.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <memory>
#include <span>

namespace nb = nanobind;

namespace kvq::python {

static void check(KvqStatus status) {
  if (status != KVQ_OK)
    throw Error(status, kvqLastError());
}

template <typename... Parameters, typename... Arguments>
static void callWithoutGil(KvqStatus (*function)(Parameters...),
                           Arguments... arguments) {
  check(withoutGil([&] { return function(arguments...); }));
}

static void *pointerTo(uintptr_t address) {
  return std::bit_cast<void *>(address);
}

/// What KVQ_CHECKED says, if it is set.
static std::optional<bool> checkedByEnvironment() {
  const char *variable = std::getenv("KVQ_CHECKED");
  if (!variable || !*variable)
    return std::nullopt;
  const std::string setting = variable;
  if (setting != "0" && setting != "1")
    throw nb::value_error(
        ("expected KVQ_CHECKED to be 0 or 1, got '" + setting + "'").c_str());
  return setting == "1";
}

namespace {

struct Bundle {
  Bundle(const nb::bytes &directory, bool emulate) {
    KvqBundle *loaded = nullptr;
    callWithoutGil(kvqLoad, directory.c_str(),
                   emulate ? KVQ_BACKEND_EMULATOR : KVQ_BACKEND_NATIVE,
                   &loaded);
    handle.reset(loaded, kvqUnload);
    check(kvqGetBundleInfo(loaded, &info));
    if (info.onGpu)
      check(kvqGetGpuIndex(loaded, &gpuIndex.emplace()));
  }

  /// Each entry shares it, so it stays loaded while any of them can run.
  std::shared_ptr<KvqBundle> handle;
  KvqBundleInfo info = {};
  std::optional<int> gpuIndex;
};

/// The tensors of one call, and what keeps their memory alive.
struct Arguments {
  std::vector<Array> arrays;
  std::vector<KvqTensor> tensors;
  void *scratch = nullptr;
  uint64_t scratchBytes = 0;
};

class Entry {
public:
  Entry(Bundle owner, const nb::bytes &name) : bundle(std::move(owner)) {
    check(kvqFindEntry(bundle.handle.get(), name.c_str(), &handle));
    KvqEntryInfo entry;
    check(kvqGetEntryInfo(handle, &entry));
    for (size_t i = 0; i < entry.tensorCount; ++i) {
      KvqTensorInfo tensor;
      check(kvqGetTensorInfo(handle, i, &tensor));
      // A dictionary finds an interned key by its address.
      const auto key =
          nb::steal<nb::str>(PyUnicode_InternFromString(tensor.name));
      if (!key.is_valid())
        throw nb::python_error();
      parameters.push_back({tensor.name, key, tensor.access != KVQ_READ});
    }
  }

  uint64_t scratchBytes(nb::handle tensors) const {
    Arguments given = emptyArguments();
    for (const Parameter &parameter : parameters)
      add(given, tensors, parameter, nullptr);
    uint64_t bytes = 0;
    check(kvqGetScratchBytes(handle, given.tensors.data(), given.tensors.size(),
                             &bytes));
    return bytes;
  }

  void launch(nb::handle tensors, nb::handle scratch,
              std::optional<uintptr_t> stream,
              std::optional<bool> checked) const {
    if (bundle.gpuIndex && !stream)
      throw Error(KVQ_ERROR_ARGUMENT, "a launch on a GPU needs a stream");
    if (!checked)
      checked = checkedByEnvironment();
    Stream own{bundle.gpuIndex && stream ? *stream : 0};
    const Arguments given =
        readResident({&tensors, 1}, scratch, bundle.gpuIndex ? &own : nullptr);
    void *queue = pointerTo(own.handle);
    if (checked.value_or(false))
      callWithoutGil(kvqCheckIndices, handle, given.tensors.data(),
                     given.tensors.size(), queue);
    callWithoutGil(checked.has_value() ? kvqLaunchUnchecked : kvqLaunch, handle,
                   given.tensors.data(), given.tensors.size(), given.scratch,
                   given.scratchBytes, queue);
  }

  std::vector<double> time(const std::vector<nb::handle> &sets,
                           nb::handle scratch, size_t replays) const {
    const Arguments given = readResident(sets, scratch, nullptr);
    std::vector<double> microseconds(replays);
    callWithoutGil(kvqTime, handle, given.tensors.data(),
                   given.tensors.size() / std::max<size_t>(sets.size(), 1),
                   sets.size(), given.scratch, given.scratchBytes,
                   microseconds.data(), replays);
    return microseconds;
  }

private:
  struct Parameter {
    const char *name;
    nb::str key;
    bool isWritten;
  };

  Arguments emptyArguments() const {
    Arguments given;
    given.arrays.reserve(parameters.size() + 1);
    given.tensors.reserve(parameters.size() + 1);
    return given;
  }

  /// Returns null for a tensor that is missing, which the runtime then names.
  static const Array *add(Arguments &given, nb::handle tensors,
                          const Parameter &parameter, Stream *stream) {
    const int isPresent =
        PySequence_Contains(tensors.ptr(), parameter.key.ptr());
    if (isPresent < 0)
      throw nb::python_error();
    if (!isPresent)
      return nullptr;
    const nb::object value = tensors[parameter.key];
    const Array &array = given.arrays.emplace_back(
        parameter.name, value, stream, !parameter.isWritten);
    given.tensors.push_back(array.tensor);
    return &array;
  }

  /// Reads tensors that must already be where the kernels run.
  Arguments readResident(std::span<const nb::handle> sets, nb::handle scratch,
                         Stream *stream) const {
    Arguments given = emptyArguments();
    for (const nb::handle tensors : sets)
      for (const Parameter &parameter : parameters)
        if (const Array *array = add(given, tensors, parameter, stream))
          checkResident(*array, parameter.isWritten);
    if (scratch.is_none())
      return given;
    const Array &array = given.arrays.emplace_back("scratch", scratch, stream);
    checkResident(array, /*isWritten=*/true);
    const KvqTensor &bytes = array.tensor;
    if (bytes.dtype != KVQ_U8 || bytes.rank != 1 ||
        (bytes.shape[0] > 1 && bytes.byteStrides[0] != 1))
      refuse("scratch", "expected a dense u8 vector, got " +
                            std::string(bundle::dtypes[bytes.dtype].name) +
                            " of rank " + std::to_string(bytes.rank) +
                            " with a byte stride of " +
                            std::to_string(bytes.byteStrides[0]));
    given.scratch = bytes.data;
    given.scratchBytes = bytes.shape[0];
    return given;
  }

  void checkResident(const Array &array, bool isWritten) const {
    const char *name = array.tensor.name;
    if (array.isOnGpu() != bundle.gpuIndex.has_value())
      refuse(name, array.isOnGpu() ? "expected host memory, got GPU memory"
                                   : "expected GPU memory, got host memory");
    // Every GPU can reach managed memory.
    if (bundle.gpuIndex && array.device.device_id != *bundle.gpuIndex &&
        array.device.device_type != nb::device::cuda_managed::value)
      refuse(name, "expected memory of GPU " +
                       std::to_string(*bundle.gpuIndex) +
                       ", where the bundle was loaded, got GPU " +
                       std::to_string(array.device.device_id));
    if (isWritten && array.whyReadOnly)
      refuse(name, std::string("it is written, but ") + array.whyReadOnly);
  }

  Bundle bundle;
  const KvqEntry *handle = nullptr;
  std::vector<Parameter> parameters;
};

} // namespace

static void bindBundles(nb::module_ &module) {
  using Self = const Bundle &;
  nb::class_<Bundle>(module, "Bundle")
      .def(nb::init<const nb::bytes &, bool>())
      .def_prop_ro("chip", [](Self self) { return self.info.chip; })
      .def_prop_ro("device", [](Self self) { return self.info.device; })
      .def_prop_ro("manifest",
                   [](Self self) { return nb::bytes(self.info.manifest); })
      .def_ro("gpu_index", &Bundle::gpuIndex)
      .def("check_faults",
           [](Self self) { check(kvqCheckFaults(self.handle.get())); })
      .def("synchronize",
           [](Self self) { callWithoutGil(kvqSynchronize, self.handle.get()); })
      .def("take_emulator_stats",
           [](Self self) {
             const char *json = nullptr;
             callWithoutGil(kvqTakeEmulatorStats, self.handle.get(), &json);
             return nb::bytes(json);
           })
      .def("allocate",
           [](Self self, uint64_t bytes) {
             void *memory = nullptr;
             callWithoutGil(kvqGpuAllocate, self.handle.get(), bytes, &memory);
             return reinterpret_cast<uintptr_t>(memory);
           })
      .def("free",
           [](Self self, uintptr_t memory) {
             callWithoutGil(kvqGpuFree, self.handle.get(), pointerTo(memory));
           })
      .def("copy_to_gpu",
           [](Self self, uintptr_t gpu, uintptr_t host, uint64_t bytes) {
             callWithoutGil(kvqCopyToGpu, self.handle.get(), pointerTo(gpu),
                            pointerTo(host), bytes);
           })
      .def("copy_from_gpu",
           [](Self self, uintptr_t host, uintptr_t gpu, uint64_t bytes) {
             callWithoutGil(kvqCopyFromGpu, self.handle.get(), pointerTo(host),
                            pointerTo(gpu), bytes);
           });
  nb::class_<Entry>(module, "Entry")
      .def(nb::init<Bundle, const nb::bytes &>())
      .def("scratch_bytes", &Entry::scratchBytes)
      .def("launch", &Entry::launch, nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg().none())
      .def("time", &Entry::time, nb::arg(), nb::arg().none(), nb::arg());
  module.def("check_bundle", [](const nb::bytes &directory) {
    callWithoutGil(kvqCheckBundle, directory.c_str());
  });
  module.def("checked_by_environment", checkedByEnvironment);
}

/// The fields of a kvq.tensors.View.
static nb::tuple describeArray(const char *name, nb::handle object) {
  const Array array(name, object);
  const KvqTensor &tensor = array.tensor;
  return nb::make_tuple(
      reinterpret_cast<uintptr_t>(tensor.data),
      bundle::dtypes[tensor.dtype].name,
      nb::tuple(
          nb::cast(std::vector(tensor.shape, tensor.shape + tensor.rank))),
      nb::tuple(nb::cast(
          std::vector(tensor.byteStrides, tensor.byteStrides + tensor.rank))),
      std::pair(array.device.device_type, array.device.device_id),
      array.isOnGpu(), array.whyReadOnly == nullptr, array.owner);
}

/// An exporter of the memory that a kvq.tensors.View describes.
template <typename... Constraints>
static nb::object exportView(nb::handle view) {
  const dlpack::dtype type =
      dlpackTypeOf(nb::cast<std::string>(view.attr("dtype")));
  const auto shape = nb::cast<std::vector<size_t>>(view.attr("shape"));
  auto strides = nb::cast<std::vector<int64_t>>(view.attr("byte_strides"));
  strides.resize(shape.size());
  for (int64_t &stride : strides)
    stride /= type.bits / 8;
  const auto [deviceType, deviceId] =
      nb::cast<std::pair<int, int>>(view.attr("device"));
  return nb::ndarray<nb::array_api, Constraints...>(
             pointerTo(nb::cast<uintptr_t>(view.attr("address"))), shape.size(),
             shape.data(), view, strides.data(), type, deviceType, deviceId)
      .cast();
}

static void bindArrays(nb::module_ &module) {
  initializeArrays();
  module.def("describe", describeArray, nb::arg(), nb::arg().none());
  module.def("describe_call", describeCall);
  module.def("export", [](nb::handle view) {
    return nb::cast<bool>(view.attr("writable")) ? exportView(view)
                                                 : exportView<nb::ro>(view);
  });
}

static void bindLabels(nb::module_ &module) {
  module.attr("LAYOUT_VERSION") = bundle::cacheLayoutVersion;
  module.def("label", [](const char *name, nb::handle cache, const char *format,
                         int64_t layoutVersion) {
    const KvqCacheLabel label = {format, layoutVersion};
    const Array array(name, cache);
    check(kvqLabelCache(&array.tensor, &label));
  });
  module.def("unlabel",
             [](uintptr_t address) { kvqUnlabelCache(pointerTo(address)); });
  module.def("find_label", [](uintptr_t address) -> nb::object {
    KvqCacheLabel label;
    check(kvqFindCacheLabel(pointerTo(address), &label));
    if (!label.format)
      return nb::none();
    return nb::make_tuple(label.format, label.layoutVersion);
  });
}

static void translateError(const std::exception_ptr &thrown, void *kvqError) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error &error) {
    const nb::handle type = static_cast<PyObject *>(kvqError);
    // A message may quote a path that is not UTF-8.
    const nb::object message =
        nb::bytes(error.what()).attr("decode")("utf-8", "replace");
    PyErr_SetObject(type.ptr(),
                    type(static_cast<int>(error.status), message).ptr());
  }
}

} // namespace kvq::python

NB_MODULE(_runtime, module) {
  using namespace kvq::python;
  // A daemon thread may rightly hold a bundle when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::object kvqError = nb::module_::import_("kvq.errors").attr("KvqError");
  nb::register_exception_translator(translateError, kvqError.release().ptr());
  bindBundles(module);
  bindArrays(module);
  bindLabels(module);
}
