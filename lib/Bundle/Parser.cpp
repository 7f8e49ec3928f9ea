// Reads manifest.json, checking each reference as it goes, so that the runtime
// can trust the result.

#include "kvq/Bundle/Parser.h"

#include "Spellings.h"
#include "kvq/Bundle/DType.h"
#include "kvq/Bundle/JsonField.h"
#include "kvq/Support/Limits.h"

#include <algorithm>
#include <bit>
#include <set>
#include <stdexcept>

namespace kvq::bundle {

using Field = JsonField;

static int64_t parseAlignment(const Field &field) {
  int64_t alignment = field.integer(1, int64_t{1} << 30);
  field.expect(std::has_single_bit(static_cast<uint64_t>(alignment)),
               "a power of two");
  return alignment;
}

static std::map<std::string, int64_t> parseIntegers(const Field &field) {
  std::map<std::string, int64_t> integers;
  for (const std::string &key : field.keys())
    integers[key] = field[key].integer();
  return integers;
}

static int64_t parseVersion(const Field &field, const std::string &subject,
                            int64_t newest) {
  int64_t version = field.integer(1);
  if (version > newest)
    throw std::runtime_error(
        subject + " has version " + std::to_string(version) +
        ", but this runtime reads up to version " + std::to_string(newest) +
        "; update the runtime or compile the bundle again");
  return version;
}

static Extent parseExtent(const Field &field) {
  return field.isString() ? Extent(field.string()) : Extent(field.integer(0));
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
  for (const Field &extent :
       field["shape"].atMost(maxRank, "dimensions in a tensor"))
    tensor.shape.push_back(parseExtent(extent));
  tensor.access = static_cast<Access>(field["access"].oneOf(accessSpellings));
  tensor.alignment = parseAlignment(field["alignment"]);
  if (field.has("inner_alignment"))
    tensor.innerAlignment = parseAlignment(field["inner_alignment"]);
  if (field.has("cache")) {
    Field cache = field["cache"];
    tensor.cache = {cache["format"].string(), cache["preset"].string(),
                    cache["layout"].string(), cache["head_dim"].integer(1)};
    tensor.cache->layoutVersion =
        cache.has("layout_version")
            ? parseVersion(cache["layout_version"],
                           "the layout of '" + tensor.name + "'",
                           cacheLayoutVersion)
            : 1;
  }
  return tensor;
}

static QueryStarts parseQueryStarts(const Field &tensor, const Entry &entry) {
  tensor["dtype"].expect(tensor["dtype"].string() == "i32", "\"i32\"");
  tensor["shape"].exactly(1);
  Field field = tensor["query_starts"];
  return {parseKnownExtent(field["sequences"], entry),
          field["max_query_len"].integer(1)};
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
  // Version 1 lists a cache's reads with its writes.
  auto &mappings = cache["access"].string() == "read" ? indices.slotReads
                                                      : indices.slotWrites;
  for (const Field &name : cache["indices"]["slot_mappings"].elements())
    mappings.push_back(nameOf(name, "i64", 1));
  if (cache["indices"].has("slot_reads"))
    for (const Field &name : cache["indices"]["slot_reads"].elements())
      indices.slotReads.push_back(parseTensorName(name, entry).dtype == "i32"
                                      ? nameOf(name, "i32", 2)
                                      : nameOf(name, "i64", 1));
  for (const Field &field : cache["indices"]["paged_reads"].elements()) {
    PagedRead &read = indices.pagedReads.emplace_back();
    read.blockTable = nameOf(field["block_table"], "i32", 2);
    read.seqLens = nameOf(field["seq_lens"], "i32", 1);
    if (field.has("query_start_loc"))
      read.queryStartLoc = nameOf(field["query_start_loc"], "i32", 1);
    if (field.has("query_rows"))
      read.queryRows = parseKnownExtent(field["query_rows"], entry);
    if (field.has("window"))
      read.window = field["window"].integer(1);
    read.rawChunk = field["raw_chunk"].boolean();
  }
  return indices;
}

static Formula parseFormula(const Field &field, const Entry &entry) {
  Formula formula = {field["constant"].integer(),
                     parseIntegers(field["factors"]),
                     field["divisor"].integer(1)};
  for (const auto &[name, factor] : formula.factors)
    field["factors"][name].expect(hasExtent(entry, name),
                                  "a factor of some tensor's extent");
  return formula;
}

static View parseView(const Field &field, const Entry &entry,
                      const Tensor &tensor) {
  const Tensor &base = parseTensorName(field["base"], entry);
  field["base"].expect(
      base.dtype == tensor.dtype &&
          (base.access != Access::Read || tensor.access == Access::Read),
      "a tensor with the view's dtype and access");
  View view{.base = base.name};
  for (const Field &offset : field["offsets"].exactly(base.shape.size()))
    view.offsets.push_back(offset.integer(0, limits::extent));
  for (const Field &each : field["dimensions"].exactly(tensor.shape.size()))
    view.dimensions.push_back(each.integer(0, std::ssize(base.shape) - 1));
  for (const Field &step : field["steps"].exactly(tensor.shape.size()))
    view.steps.push_back(step.integer(1, limits::extent));
  field.expect(liesWithin(view, tensor, base), "a view within its base");
  return view;
}

/// `entry` has the tensors before this one.
static Origin parseOrigin(const Field &field, const Entry &entry,
                          const Tensor &tensor) {
  for (const Field &extent : field["shape"].elements())
    parseKnownExtent(extent, entry);
  if (field.has("view"))
    return parseView(field["view"], entry, tensor);
  if (field.has("scratch_offset"))
    return Temporary{parseFormula(field["scratch_offset"], entry)};
  field["access"].expect(tensor.access == Access::Read, "\"read\"");
  Constant constant;
  const std::string digits = field["hex_bytes"].string();
  field["hex_bytes"].expect(digits.size() % 2 == 0 &&
                                digits.find_first_not_of(hexDigits) ==
                                    std::string::npos,
                            "pairs of lower-case hexadecimal digits");
  for (size_t i = 0; i < digits.size(); i += 2)
    constant.bytes.push_back(hexDigits.find(digits[i]) << 4 |
                             hexDigits.find(digits[i + 1]));
  return constant;
}

static Argument parseArgument(const Field &field, const Entry &entry) {
  Argument argument;
  argument.kind =
      static_cast<Argument::Kind>(field["kind"].oneOf(argumentKindSpellings));
  if (argument.kind == Argument::Kind::Scratch)
    return argument;
  const Tensor &tensor = parseTensorName(field["tensor"], entry);
  argument.tensor = tensor.name;
  if (argument.kind == Argument::Kind::Pointer)
    return argument;
  argument.dimension = field["dimension"].integer(0);
  field["dimension"].expect(argument.dimension < std::ssize(tensor.shape),
                            "less than " + std::to_string(tensor.shape.size()));
  return argument;
}

static Launch parseLaunch(const Field &field, const Entry &entry) {
  Launch launch;
  launch.kernel = field["kernel"].string();
  for (size_t axis = 0; axis < 3; ++axis) {
    launch.grid[axis] = parseFormula(field["grid"].exactly(3)[axis], entry);
    launch.workgroup[axis] =
        field["workgroup"].exactly(3)[axis].integer(1, UINT32_MAX);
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
  launch.resources = parseIntegers(field["resources"]);
  launch.returnsError =
      field.has("returns_error") && field["returns_error"].boolean();
  if (field.has("dynamic_lds_bytes"))
    launch.dynamicLdsBytes = field["dynamic_lds_bytes"].integer(0, INT32_MAX);
  launch.overlaps = field.has("overlaps") && field["overlaps"].boolean();
  return launch;
}

static Entry parseEntry(const Field &field) {
  Entry entry;
  entry.name = field["name"].string();
  if (field.has("remarks"))
    for (const Field &remark : field["remarks"].elements())
      entry.remarks.push_back(remark.string());
  std::vector<Field> items =
      field["tensors"].atMost(limits::tensors, "tensors");
  const size_t supplied = items.size();
  if (field.has("derived_tensors"))
    std::ranges::copy(
        field["derived_tensors"].atMost(limits::tensors, "tensors"),
        std::back_inserter(items));
  for (const Field &item : items) {
    Tensor tensor = parseTensor(item);
    item["name"].expect(
        std::ranges::count(entry.tensors, tensor.name, &Tensor::name) == 0,
        "a name that no other tensor has");
    if (entry.tensors.size() >= supplied)
      tensor.origin = parseOrigin(item, entry, tensor);
    entry.tensors.push_back(std::move(tensor));
  }
  // These may name a later tensor, or its extent.
  for (size_t i = 0; const Field &item : items) {
    if (item.has("query_starts"))
      entry.tensors[i].queryStarts = parseQueryStarts(item, entry);
    if (item.has("indices"))
      entry.tensors[i].indices = parseIndices(item, entry);
    ++i;
  }
  entry.scratchBytes = parseFormula(field["scratch_bytes"], entry);
  entry.scratchAlignment = parseAlignment(field["scratch_alignment"]);
  for (const Field &launch : field["launches"].elements())
    entry.launches.push_back(parseLaunch(launch, entry));
  return entry;
}

Manifest parseManifest(std::string_view text) {
  Field root = Field::parse(text, "manifest");

  Manifest manifest;
  // First, because a newer version may have changed every other field.
  manifest.version = static_cast<int>(
      parseVersion(root["version"], "the manifest", manifestVersion));
  manifest.chip = root["chip"].string();
  manifest.codeObject = root["code_object"].string();
  root["code_object"].expect(!manifest.codeObject.empty() &&
                                 manifest.codeObject.find('/') ==
                                     std::string::npos,
                             "the name of a file beside the manifest");
  if (manifest.version >= 2)
    manifest.codeDigest = {root["code_bytes"].integer(0),
                           root["code_crc32"].integer(0, UINT32_MAX)};
  if (root.has("features"))
    for (const Field &feature : root["features"].elements())
      manifest.features.push_back(feature.string());
  std::set<std::string> names;
  for (const Field &entry : root["entries"].elements()) {
    manifest.entries.push_back(parseEntry(entry));
    entry["name"].expect(names.insert(manifest.entries.back().name).second,
                         "a name that no other entry has");
  }
  return manifest;
}

} // namespace kvq::bundle
