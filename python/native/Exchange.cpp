#include "Exchange.h"

#include <string>
#include <unordered_map>

namespace nb = nanobind;

namespace kvq::python {

/// No kernel asks more of an input.
static constexpr uintptr_t largestAlignment = 16;

static const dlpack::ExchangeApi *readApi(nb::handle type) {
  constexpr const char *capsuleName = "dlpack_exchange_api";
  const nb::object capsule =
      nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const dlpack::ExchangeApi *api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), capsuleName))
    api = static_cast<const dlpack::ExchangeApi *>(
        PyCapsule_GetPointer(capsule.ptr(), capsuleName));
  while (api && api->version.major != dlpack::major_version)
    api = api->olderVersion;
  return api;
}

Exchange findExchange(nb::handle type) {
  // The protocol lets a consumer keep the API for a type.
  static auto &known = *new std::unordered_map<PyObject *, Exchange>;
  if (const auto found = known.find(type.ptr()); found != known.end())
    return found->second;
  const dlpack::ExchangeApi *api = readApi(type);
  const nb::object torch =
      nb::module_::import_("sys").attr("modules").attr("get")("torch");
  const bool isTorch =
      api && api == readApi(nb::getattr(torch, "Tensor", nb::none()));
  // The reference keeps another type from taking this one's address.
  return known[type.inc_ref().ptr()] = {api, isTorch};
}

static nb::object describeArgument(nb::handle argument, std::string &bytes) {
  const dlpack::ExchangeApi *api = findExchange(argument.type()).api;
  if (!api || !api->borrowTensor)
    return nb::borrow(argument);
  dlpack::dltensor tensor;
  if (api->borrowTensor(argument.ptr(), &tensor) != 0)
    throw nb::python_error();
  bytes.clear();
  auto append = [&](const auto *items, size_t count = 1) {
    bytes.append(reinterpret_cast<const char *>(items), count * sizeof *items);
  };
  const uintptr_t misalignment =
      (reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset) %
      largestAlignment;
  append(&misalignment);
  append(&tensor.device);
  append(&tensor.dtype);
  append(tensor.shape, tensor.ndim);
  append(tensor.strides, tensor.ndim);
  return nb::bytes(bytes.data(), bytes.size());
}

nb::tuple describeCall(const nb::tuple &arguments) {
  std::string bytes;
  const auto count = static_cast<Py_ssize_t>(arguments.size());
  auto described = nb::steal<nb::tuple>(PyTuple_New(count));
  if (!described.is_valid())
    throw nb::python_error();
  for (Py_ssize_t i = 0; i < count; ++i)
    PyTuple_SetItem(described.ptr(), i,
                    describeArgument(arguments[i], bytes).release().ptr());
  return described;
}

} // namespace kvq::python
