#include "Array.h"

#include "Exchange.h"
#include "Gil.h"
#include "kvq/Bundle/DType.h"

#include <algorithm>

namespace nb = nanobind;

namespace kvq::python {

static constexpr dlpack::dtype typeOf(dlpack::dtype_code code, uint8_t bits) {
  return {static_cast<uint8_t>(code), bits, 1};
}

/// In the order of KvqDType.
static constexpr std::array dlpackTypes = {
    typeOf(dlpack::dtype_code::Bfloat, 16),
    typeOf(dlpack::dtype_code::Float, 16),
    typeOf(dlpack::dtype_code::Float, 32),
    typeOf(dlpack::dtype_code::UInt, 8),
    typeOf(dlpack::dtype_code::Int, 32),
    typeOf(dlpack::dtype_code::Int, 64)};

/// These two are never released.
static nb::handle numpyArray, numpyBfloat16;

void initializeArrays() {
  const nb::module_ numpy = nb::module_::import_("numpy");
  const nb::module_ mlTypes = nb::module_::import_("ml_dtypes");
  numpyArray = nb::object(numpy.attr("ndarray")).release();
  numpyBfloat16 = numpy.attr("dtype")(mlTypes.attr("bfloat16")).release();
}

dlpack::dtype dlpackTypeOf(const std::string &name) {
  const bundle::DType *type = bundle::findDType(name);
  if (!type)
    throw nb::value_error(("expected a known dtype, got " + name).c_str());
  return dlpackTypes[type - bundle::dtypes.data()];
}

void refuse(const char *tensor, const std::string &reason) {
  throw Error(KVQ_ERROR_ARGUMENT,
              "tensor '" + std::string(tensor) + "': " + reason);
}

static std::string typeNameOf(nb::handle object) {
  return nb::str(object.type().attr("__name__")).c_str();
}

/// Turns the error that the exporter raised into a refusal.
[[noreturn]] static void refuseExport(const char *name, nb::handle object) {
  if (!PyErr_ExceptionMatches(PyExc_Exception))
    throw nb::python_error();
  const nb::python_error error;
  if (!nb::hasattr(object, "__dlpack__"))
    refuse(name, "expected an array or a tensor, got " + typeNameOf(object));
  const std::string reason = nb::str(error.value()).c_str();
  refuse(name, "expected an array that DLPack can share, but this " +
                   typeNameOf(object) +
                   " says: " + reason.substr(0, reason.find('\n')));
}

static std::string spell(dlpack::dtype type) {
  constexpr std::array kinds = {"int",    "uint",    "float", "handle",
                                "bfloat", "complex", "bool"};
  return (type.code < kinds.size() ? kinds[type.code] : "float") +
         std::to_string(type.bits) +
         (type.lanes == 1 ? "" : "x" + std::to_string(type.lanes));
}

static bool isGpu(int32_t deviceType) {
  return deviceType == nb::device::cuda::value ||
         deviceType == nb::device::cuda_managed::value ||
         deviceType == nb::device::rocm::value;
}

static bool isHost(int32_t deviceType) {
  return deviceType == nb::device::cpu::value ||
         deviceType == nb::device::cuda_host::value ||
         deviceType == nb::device::rocm_host::value;
}

/// Returns null, with Python's error set, if it fails.
static nb::object callMethod(nb::handle object, const char *name,
                             const nb::dict &options) {
  nb::object method = nb::steal(PyObject_GetAttrString(object.ptr(), name));
  const nb::tuple none;
  if (!method.is_valid())
    return method;
  return nb::steal(parkingAtExit(
      [&] { return PyObject_Call(method.ptr(), none.ptr(), options.ptr()); }));
}

/// The `stream` of `__dlpack__`, which depends on the array's device.
static nb::object streamArgument(const char *name, nb::handle object,
                                 Stream *stream) {
  if (!stream)
    return nb::none();
  const nb::object device = callMethod(object, "__dlpack_device__", nb::dict());
  if (!device.is_valid())
    refuseExport(name, object);
  const auto deviceType = nb::cast<int32_t>(nb::int_(device[0]));
  if (!isGpu(deviceType))
    return nb::none();
  const bool isCudaDefault =
      stream->handle == 0 && deviceType != nb::device::rocm::value;
  return nb::int_(isCudaDefault ? dlpack::cudaDefaultStream : stream->handle);
}

static nb::object exportCapsule(const char *name, nb::handle object,
                                Stream *stream) {
  nb::dict options;
  options["stream"] = streamArgument(name, object, stream);
  options["max_version"] =
      nb::make_tuple(dlpack::major_version, dlpack::minor_version);
  options["copy"] = false;
  nb::object capsule = callMethod(object, "__dlpack__", options);
  // An exporter from before DLPack 1.0 knows only `stream`.
  if (!capsule.is_valid() && PyErr_ExceptionMatches(PyExc_TypeError)) {
    PyErr_Clear();
    nb::del(options["max_version"]);
    nb::del(options["copy"]);
    capsule = callMethod(object, "__dlpack__", options);
  }
  if (!capsule.is_valid())
    refuseExport(name, object);
  return capsule;
}

Array::Array(const char *name, nb::handle object, Stream *stream,
             bool isOnlyRead) {
  tensor.name = name;
  if (borrow(object, stream, isOnlyRead))
    return;
  // NumPy does not export the types of ml_dtypes, but it does export their
  // bits.
  const bool isBfloat16 =
      PyObject_TypeCheck(object.ptr(),
                         reinterpret_cast<PyTypeObject *>(numpyArray.ptr())) &&
      numpyBfloat16.equal(object.attr("dtype"));
  const dlpack::dltensor &source = acquire(
      isBfloat16 ? object.attr("view")("uint16") : nb::borrow(object), stream);
  describe(source, isBfloat16 ? dlpackTypes[KVQ_BF16] : source.dtype);
}

bool Array::isOnGpu() const { return isGpu(device.device_type); }

/// Only `__dlpack__` can make another stream wait for the array.
bool Array::isReadyOn(Stream *stream, const dlpack::ExchangeApi &api,
                      dlpack::device where, nb::handle object) const {
  if (!stream || !isGpu(where.device_type))
    return true;
  const std::pair library(&api, where.device_id);
  if (stream->isCurrentIn == library)
    return true;
  void *current = nullptr;
  if (api.currentStream(where.device_type, where.device_id, &current) != 0)
    refuseExport(tensor.name, object);
  if (reinterpret_cast<uintptr_t>(current) != stream->handle)
    return false;
  stream->isCurrentIn = library;
  return true;
}

bool Array::borrow(nb::handle object, Stream *stream, bool isOnlyRead) {
  const auto [api, isAlwaysWritable] = findExchange(object.type());
  if (!api || !api->borrowTensor || !(isOnlyRead || isAlwaysWritable))
    return false;
  dlpack::dltensor source;
  if (api->borrowTensor(object.ptr(), &source) != 0)
    refuseExport(tensor.name, object);
  describe(source, source.dtype);
  owner = nb::borrow(object);
  return isReadyOn(stream, *api, device, object);
}

const dlpack::dltensor &Array::acquire(nb::handle object, Stream *stream) {
  if (const dlpack::ExchangeApi *api = findExchange(object.type()).api) {
    dlpack::ManagedTensor *managed = nullptr;
    if (api->exportTensor(object.ptr(), &managed) != 0)
      refuseExport(tensor.name, object);
    owner = nb::capsule(managed, [](void *pointer) noexcept {
      if (auto *self = static_cast<dlpack::ManagedTensor *>(pointer);
          self->deleter)
        self->deleter(self);
    });
    if (isReadyOn(stream, *api, managed->tensor.device, object))
      return adopt(managed);
  }

  // The capsule is left unconsumed, so it frees the description itself.
  owner = exportCapsule(tensor.name, object, stream);
  if (PyCapsule_IsValid(owner.ptr(), "dltensor_versioned"))
    return adopt(static_cast<dlpack::ManagedTensor *>(
        PyCapsule_GetPointer(owner.ptr(), "dltensor_versioned")));
  if (!PyCapsule_IsValid(owner.ptr(), "dltensor"))
    refuse(tensor.name, "expected a DLPack capsule from __dlpack__, got " +
                            typeNameOf(owner));
  whyReadOnly = "the array may be immutable, as JAX's are: only DLPack 1.0 and "
                "later can say that it is not";
  return *static_cast<dlpack::dltensor *>(
      PyCapsule_GetPointer(owner.ptr(), "dltensor"));
}

const dlpack::dltensor &Array::adopt(dlpack::ManagedTensor *managed) {
  if (managed->version.major != dlpack::major_version)
    refuse(tensor.name, "expected DLPack 1, got DLPack " +
                            std::to_string(managed->version.major));
  if (managed->flags & dlpack::readOnlyFlag)
    whyReadOnly = "the array is read-only";
  else if (managed->flags & dlpack::copiedFlag)
    whyReadOnly = "the array exported a copy of itself";
  return managed->tensor;
}

void Array::describe(const dlpack::dltensor &source, dlpack::dtype type) {
  device = source.device;
  if (!isHost(device.device_type) && !isOnGpu())
    refuse(tensor.name,
           "expected CPU, CUDA or ROCm memory, got DLPack's device type " +
               std::to_string(device.device_type));
  const auto *known = std::ranges::find(dlpackTypes, type);
  if (known == dlpackTypes.end())
    refuse(tensor.name, "expected bfloat16, float16, float32, uint8, int32 or "
                        "int64, got " +
                            spell(type));
  if (source.ndim < 0 || source.ndim > KVQ_MAX_RANK)
    refuse(tensor.name, "expected at most " + std::to_string(KVQ_MAX_RANK) +
                            " dimensions, got " + std::to_string(source.ndim));
  tensor.data = static_cast<char *>(source.data) + source.byte_offset;
  tensor.dtype = static_cast<KvqDType>(known - dlpackTypes.begin());
  tensor.rank = source.ndim;
  uint64_t dense = 1;
  for (size_t d = tensor.rank; d-- > 0;) {
    const uint64_t stride = source.strides ? source.strides[d] : dense;
    tensor.shape[d] = source.shape[d];
    tensor.byteStrides[d] = static_cast<int64_t>(stride * (type.bits / 8));
    dense *= source.shape[d];
  }
}

} // namespace kvq::python
