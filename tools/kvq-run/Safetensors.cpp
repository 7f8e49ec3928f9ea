#include "Safetensors.h"

#include "kvq/Bundle/DType.h"

#include <nlohmann/json.hpp>

#include <bit>
#include <cstring>

namespace kvq::run {

using bundle::JsonField;
using nlohmann::json;

static constexpr const char *metadataKey = "__metadata__";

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

/// Puts `context` before the message of whatever `body` throws.
template <typename Body>
static auto within(const std::string &context, const Body &body) {
  try {
    return body();
  } catch (const std::runtime_error &error) {
    throw std::runtime_error(context + ": " + error.what());
  }
}

/// Leaves the tensors' data in `file`.
static JsonField takeHeader(Mapping &file) {
  // The format's own limit.
  constexpr uint64_t longestHeader = 100'000'000;
  std::span<const char> bytes = file.bytes();
  uint64_t length = 0;
  if (bytes.size() < sizeof length)
    throw std::runtime_error("it has only " + std::to_string(bytes.size()) +
                             " bytes");
  std::memcpy(&length, bytes.data(), sizeof length);
  bytes = bytes.subspan(sizeof length);
  if (length > bytes.size())
    throw std::runtime_error("a header of " + std::to_string(length) +
                             " bytes does not fit in the " +
                             std::to_string(bytes.size()) + " that remain");
  if (length > longestHeader)
    throw std::runtime_error("expected a header of at most " +
                             std::to_string(longestHeader) + " bytes, got " +
                             std::to_string(length));
  JsonField header = within("its header is not a JSON object", [&] {
    // Some writers pad with zeros in place of spaces.
    std::string_view text(bytes.data(), length);
    text = text.substr(0, text.find_last_not_of('\0') + 1);
    JsonField parsed = JsonField::parse(text, "header");
    parsed.expect(parsed.isObject(), "an object");
    return parsed;
  });
  file = file.slice(sizeof length + length, bytes.size() - length);
  return header;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path &filePath)
    : path(filePath), data(Mapping::ofFile(filePath)),
      header(within(path + ": not a safetensors file",
                    [&] { return takeHeader(data); })) {}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names = header.keys();
  std::erase(names, metadataKey);
  return names;
}

static HostTensor readRecord(const std::string &name, const JsonField &record,
                             const Mapping &data) {
  HostTensor tensor{name};
  const std::string &dtype = record["dtype"].string();
  const auto *known = std::ranges::find(bundle::dtypes, dtype, fileSpelling);
  if (known == bundle::dtypes.end())
    throw std::runtime_error("expected BF16, F16, F32, U8, I32 or I64, got " +
                             dtype);
  tensor.dtype = static_cast<KvqDType>(known - bundle::dtypes.begin());
  for (const JsonField &extent :
       record["shape"].atMost(KVQ_MAX_RANK, "dimensions"))
    tensor.shape.push_back(extent.integer(0));

  std::vector<JsonField> offsets = record["data_offsets"].exactly(2);
  size_t begin = offsets[0].integer(0);
  size_t end = offsets[1].integer(0);
  size_t size = tensor.denseBytes();
  if (begin > end || end > data.bytes().size() || end - begin != size)
    throw std::runtime_error(
        "expected " + std::to_string(size) + " bytes within the file's " +
        std::to_string(data.bytes().size()) + " of data, got the offsets " +
        json{begin, end}.dump());
  tensor.memory = data.slice(begin, size);
  return tensor;
}

HostTensor SafetensorsReader::read(const std::string &name) const {
  std::string subject = path + ": tensor '" + name + "'";
  if (!header.has(name)) {
    std::string present;
    for (const std::string &other : names())
      present += " " + other;
    throw std::runtime_error(subject + " is missing; the file has:" + present);
  }
  return within(subject, [&] { return readRecord(name, header[name], data); });
}

const char *SafetensorsReader::metadata(const std::string &key) const {
  return within(path, [&] {
    return header.has(metadataKey) && header[metadataKey].has(key)
               ? header[metadataKey][key].string().c_str()
               : nullptr;
  });
}

void writeSafetensors(AtomicFile &file, const std::vector<HostTensor> &tensors,
                      const Metadata &metadata) {
  json header = json::object();
  if (!metadata.empty())
    header[metadataKey] = metadata;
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
