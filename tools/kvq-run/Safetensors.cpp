#include "Safetensors.h"

#include "kvq/Bundle/DType.h"

#include <nlohmann/json.hpp>

#include <bit>
#include <cstring>

namespace kvq::run {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little);

static std::string fileSpelling(const bundle::DType &dtype) {
  std::string name = dtype.name;
  for (char &letter : name)
    letter = static_cast<char>(std::toupper(letter));
  return name;
}

size_t HostTensor::denseBytes() const {
  int64_t bytes = bundle::dtypes[dtype].bytes;
  for (int64_t extent : shape)
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes))
      throw std::runtime_error("tensor '" + name +
                               "' has the impossible shape " +
                               json(shape).dump());
  return bytes;
}

void SafetensorsReader::refuse(const std::string &reason) const {
  throw std::runtime_error(path.string() + ": " + reason);
}

SafetensorsReader::SafetensorsReader(std::filesystem::path filePath)
    : path(std::move(filePath)) {
  Mapping file = Mapping::ofFile(path);
  std::span<const char> bytes = file.bytes();
  uint64_t length = 0;
  if (bytes.size() < sizeof length)
    refuse("not a safetensors file: it has only " +
           std::to_string(bytes.size()) + " bytes");
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes = bytes.subspan(sizeof length);
  if (length > bytes.size())
    refuse("not a safetensors file: a header of " + std::to_string(length) +
           " bytes does not fit in the " + std::to_string(bytes.size()) +
           " that remain");
  header = std::make_unique<json>(
      json::parse(bytes.begin(), bytes.begin() + length, nullptr, false));
  if (!header->is_object())
    refuse("not a safetensors file: its header is not a JSON object");
  data = file.slice(sizeof length + length, bytes.size() - length);
}

SafetensorsReader::~SafetensorsReader() = default;

HostTensor SafetensorsReader::read(const std::string &name) const {
  std::string subject = "tensor '" + name + "'";
  if (!header->contains(name)) {
    std::string present;
    for (const auto &item : header->items())
      if (item.key() != "__metadata__")
        present += " " + item.key();
    refuse(subject + " is missing; the file has:" + present);
  }

  HostTensor tensor{name};
  std::string dtype;
  std::array<uint64_t, 2> offsets{};
  try {
    const json &record = header->at(name);
    record.at("dtype").get_to(dtype);
    record.at("shape").get_to(tensor.shape);
    record.at("data_offsets").get_to(offsets);
  } catch (const json::exception &error) {
    refuse(subject + " is malformed: " + error.what());
  }

  const auto *known = std::ranges::find(bundle::dtypes, dtype, fileSpelling);
  if (known == bundle::dtypes.end())
    refuse(subject + ": expected BF16, F16, F32, U8, I32 or I64, got " + dtype);
  tensor.dtype = static_cast<KvqDType>(known - bundle::dtypes.begin());
  if (tensor.shape.size() > KVQ_MAX_RANK)
    refuse(subject + ": expected at most " + std::to_string(KVQ_MAX_RANK) +
           " dimensions, got " + std::to_string(tensor.shape.size()));

  auto [begin, end] = offsets;
  size_t size = tensor.denseBytes();
  if (begin > end || end > data.bytes().size() || end - begin != size)
    refuse(subject + ": expected " + std::to_string(size) +
           " bytes within the file's " + std::to_string(data.bytes().size()) +
           " of data, got the offsets " + json(offsets).dump());
  tensor.memory = data.slice(begin, size);
  return tensor;
}

const char *SafetensorsReader::metadata(const std::string &key) const {
  auto all = header->find("__metadata__");
  if (all == header->end() || !all->contains(key))
    return nullptr;
  const json &value = all->at(key);
  if (!value.is_string())
    refuse("metadata '" + key + "': expected a string, got " + value.dump());
  return value.get_ref<const std::string &>().c_str();
}

void writeSafetensors(AtomicFile &file, const std::vector<HostTensor> &tensors,
                      const Metadata &metadata) {
  json header = json::object();
  if (!metadata.empty())
    header["__metadata__"] = metadata;
  size_t offset = 0;
  for (const HostTensor &tensor : tensors) {
    size_t end = offset + tensor.denseBytes();
    header[tensor.name] = {
        {"dtype", fileSpelling(bundle::dtypes[tensor.dtype])},
        {"shape", tensor.shape},
        {"data_offsets", {offset, end}}};
    offset = end;
  }

  // Padding aligns the first tensor, so that a later run can use it in place.
  constexpr size_t dataAlignment = 256;
  std::string text = header.dump();
  while ((sizeof(uint64_t) + text.size()) % dataAlignment != 0)
    text += ' ';
  file.append(std::bit_cast<std::array<char, 8>>(uint64_t{text.size()}));
  file.append(text);
  for (const HostTensor &tensor : tensors)
    file.append(tensor.memory.bytes());
}

} // namespace kvq::run
