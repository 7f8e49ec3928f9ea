// Reads manifest.json, checking each reference as it goes, so that the runtime
// can trust the result.

#include "kvq/Bundle/Parser.h"

#include "Spellings.h"
#include "kvq/Bundle/DType.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace kvq::bundle {
namespace {

/// A JSON value that knows its path, for errors.
class Field {
public:
  Field(const nlohmann::json &value, std::string path)
      : value(value), path(std::move(path)) {}

  void expect(bool holds, const std::string &expected) const {
    if (holds)
      return;
    std::string actual = value.is_structured()
                             ? std::string("an ") + value.type_name()
                             : value.dump();
    if (value.is_array())
      actual += " of " + std::to_string(value.size());
    throw std::runtime_error(path + ": expected " + expected + ", got " +
                             actual);
  }

  bool has(const std::string &key) const { return value.contains(key); }
  bool isString() const { return value.is_string(); }

  Field operator[](const std::string &key) const {
    expect(value.is_object(), "an object");
    if (!has(key))
      throw std::runtime_error(path + ": the field '" + key + "' is missing");
    return {value[key], path + "." + key};
  }

  std::vector<Field> elements() const {
    expect(value.is_array(), "an array");
    std::vector<Field> fields;
    fields.reserve(value.size());
    for (size_t i = 0; i < value.size(); ++i)
      fields.emplace_back(value[i], path + "[" + std::to_string(i) + "]");
    return fields;
  }

  std::vector<Field> triple() const {
    expect(value.is_array() && value.size() == 3, "an array of 3");
    return elements();
  }

  std::string string() const {
    expect(isString(), "a string");
    return value.get<std::string>();
  }

  int64_t integer() const {
    expect(value.is_number_integer(), "an integer");
    return value.get<int64_t>();
  }

  bool boolean() const {
    expect(value.is_boolean(), "true or false");
    return value.get<bool>();
  }

  int64_t version(const std::string &subject, int64_t newest) const {
    if (atLeast(1) > newest)
      throw std::runtime_error(
          subject + " has version " + std::to_string(integer()) +
          ", but this runtime reads up to version " + std::to_string(newest) +
          "; update the runtime or compile the bundle again");
    return integer();
  }

  int64_t atLeast(int64_t least) const {
    expect(integer() >= least, "at least " + std::to_string(least));
    return integer();
  }

  int64_t powerOfTwo() const {
    expect(std::has_single_bit(static_cast<uint64_t>(atLeast(1))),
           "a power of two");
    return integer();
  }

  std::map<std::string, int64_t> integers() const {
    expect(value.is_object(), "an object");
    std::map<std::string, int64_t> result;
    for (const auto &item : value.items())
      result[item.key()] = (*this)[item.key()].integer();
    return result;
  }

  template <typename Enum, size_t N>
  Enum oneOf(const std::array<const char *, N> &spellings) const {
    auto found = std::ranges::find(spellings, string());
    expect(found != spellings.end(),
           "one of " + nlohmann::json(spellings).dump());
    return static_cast<Enum>(found - spellings.begin());
  }

private:
  const nlohmann::json &value;
  std::string path;
};

} // namespace

static Extent parseExtent(const Field &field) {
  return field.isString() ? Extent(field.string()) : Extent(field.atLeast(0));
}

static bool hasExtent(const Entry &entry, const Extent &extent) {
  return std::ranges::any_of(entry.tensors, [&](const Tensor &tensor) {
    return std::ranges::count(tensor.shape, extent) != 0;
  });
}

static Extent parseKnownExtent(const Field &field, const Entry &entry) {
  Extent extent = parseExtent(field);
  field.expect(!field.isString() || hasExtent(entry, extent),
               "some tensor's extent");
  return extent;
}

static const Tensor &parseTensorName(const Field &field, const Entry &entry) {
  auto tensor = std::ranges::find(entry.tensors, field.string(), &Tensor::name);
  field.expect(tensor != entry.tensors.end(), "one of the entry's tensors");
  return *tensor;
}

static Tensor parseTensor(const Field &field) {
  Tensor tensor;
  tensor.name = field["name"].string();
  tensor.dtype = field["dtype"].string();
  field["dtype"].expect(findDType(tensor.dtype) != nullptr, "a known dtype");
  for (const Field &extent : field["shape"].elements())
    tensor.shape.push_back(parseExtent(extent));
  tensor.access = field["access"].oneOf<Access>(accessSpellings);
  tensor.alignment = field["alignment"].powerOfTwo();
  if (field.has("inner_alignment"))
    tensor.innerAlignment = field["inner_alignment"].powerOfTwo();
  if (field.has("cache")) {
    Field cache = field["cache"];
    tensor.cache = {cache["format"].string(), cache["preset"].string(),
                    cache["layout"].string(), cache["head_dim"].atLeast(1)};
    tensor.cache->layoutVersion =
        cache.has("layout_version")
            ? cache["layout_version"].version(
                  "the layout of '" + tensor.name + "'", cacheLayoutVersion)
            : 1;
  }
  return tensor;
}

static QueryStarts parseQueryStarts(const Field &tensor, const Entry &entry) {
  tensor["dtype"].expect(tensor["dtype"].string() == "i32", "\"i32\"");
  tensor["shape"].expect(tensor["shape"].elements().size() == 1,
                         "an array of 1");
  Field field = tensor["query_starts"];
  return {parseKnownExtent(field["sequences"], entry),
          field["max_query_len"].atLeast(1)};
}

static CacheIndices parseIndices(const Field &cache, const Entry &entry) {
  auto nameOf = [&](const Field &field, const std::string &dtype, size_t rank) {
    const Tensor &tensor = parseTensorName(field, entry);
    field.expect(tensor.dtype == dtype && tensor.shape.size() == rank,
                 "a tensor of " + dtype + " and rank " + std::to_string(rank));
    return tensor.name;
  };
  cache["shape"].expect(cache["shape"].elements().size() >= 2,
                        "blocks and a block size");
  CacheIndices indices;
  for (const Field &name : cache["indices"]["slot_mappings"].elements())
    indices.slotMappings.push_back(nameOf(name, "i64", 1));
  for (const Field &field : cache["indices"]["paged_reads"].elements()) {
    PagedRead &read = indices.pagedReads.emplace_back();
    read.blockTable = nameOf(field["block_table"], "i32", 2);
    read.seqLens = nameOf(field["seq_lens"], "i32", 1);
    if (field.has("query_start_loc"))
      read.queryStartLoc = nameOf(field["query_start_loc"], "i32", 1);
    if (field.has("query_rows"))
      read.queryRows = parseKnownExtent(field["query_rows"], entry);
    if (field.has("window"))
      read.window = field["window"].atLeast(1);
    read.rawChunk = field["raw_chunk"].boolean();
  }
  return indices;
}

static Formula parseFormula(const Field &field, const Entry &entry) {
  Formula formula = {field["constant"].integer(), field["factors"].integers(),
                     field["divisor"].atLeast(1)};
  for (const auto &[name, factor] : formula.factors)
    field["factors"][name].expect(hasExtent(entry, name),
                                  "a factor of some tensor's extent");
  return formula;
}

static Argument parseArgument(const Field &field, const Entry &entry) {
  Argument argument;
  argument.kind = field["kind"].oneOf<Argument::Kind>(argumentKindSpellings);
  if (argument.kind == Argument::Kind::Scratch)
    return argument;
  const Tensor &tensor = parseTensorName(field["tensor"], entry);
  argument.tensor = tensor.name;
  if (argument.kind == Argument::Kind::Pointer)
    return argument;
  argument.dimension = field["dimension"].atLeast(0);
  field["dimension"].expect(argument.dimension < std::ssize(tensor.shape),
                            "less than " + std::to_string(tensor.shape.size()));
  return argument;
}

static Launch parseLaunch(const Field &field, const Entry &entry) {
  Launch launch;
  launch.kernel = field["kernel"].string();
  for (size_t axis = 0; axis < 3; ++axis) {
    launch.grid[axis] = parseFormula(field["grid"].triple()[axis], entry);
    launch.workgroup[axis] = field["workgroup"].triple()[axis].atLeast(1);
  }
  bool seenScalar = false;
  for (const Field &item : field["arguments"].elements()) {
    Argument argument = parseArgument(item, entry);
    bool scalar = argument.kind == Argument::Kind::Extent ||
                  argument.kind == Argument::Kind::ByteStride;
    item["kind"].expect(scalar || !seenScalar,
                        "a scalar, since pointers come first");
    seenScalar |= scalar;
    launch.arguments.push_back(std::move(argument));
  }
  launch.resources = field["resources"].integers();
  return launch;
}

static Entry parseEntry(const Field &field) {
  Entry entry;
  entry.name = field["name"].string();
  for (const Field &remark : field["remarks"].elements())
    entry.remarks.push_back(remark.string());
  for (const Field &item : field["tensors"].elements()) {
    Tensor tensor = parseTensor(item);
    item["name"].expect(
        std::ranges::count(entry.tensors, tensor.name, &Tensor::name) == 0,
        "a name that no other tensor has");
    entry.tensors.push_back(std::move(tensor));
  }
  // These may name a later tensor, or its extent.
  for (size_t i = 0; const Field &item : field["tensors"].elements()) {
    if (item.has("query_starts"))
      entry.tensors[i].queryStarts = parseQueryStarts(item, entry);
    if (item.has("indices"))
      entry.tensors[i].indices = parseIndices(item, entry);
    ++i;
  }
  entry.scratchBytes = parseFormula(field["scratch_bytes"], entry);
  entry.scratchAlignment = field["scratch_alignment"].powerOfTwo();
  for (const Field &launch : field["launches"].elements())
    entry.launches.push_back(parseLaunch(launch, entry));
  return entry;
}

Manifest parseManifest(std::string_view text) {
  nlohmann::json json;
  try {
    json = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception &error) {
    throw std::runtime_error(std::string("not JSON: ") + error.what());
  }
  Field root(json, "manifest");

  Manifest manifest;
  // First, because a newer version may have changed every other field.
  manifest.version = static_cast<int>(
      root["version"].version("the manifest", manifestVersion));
  manifest.chip = root["chip"].string();
  manifest.codeObject = root["code_object"].string();
  root["code_object"].expect(!manifest.codeObject.empty() &&
                                 manifest.codeObject.find('/') ==
                                     std::string::npos,
                             "the name of a file beside the manifest");
  for (const Field &entry : root["entries"].elements())
    manifest.entries.push_back(parseEntry(entry));
  return manifest;
}

} // namespace kvq::bundle
