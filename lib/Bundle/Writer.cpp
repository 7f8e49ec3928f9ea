// Writes manifest.json.

#include "Spellings.h"
#include "kvq/Bundle/Manifest.h"

#include <nlohmann/json.hpp>

namespace kvq::bundle {

using Json = nlohmann::ordered_json;

template <typename Range>
static Json writeEach(const Range &items);

static Json write(const Extent &extent) {
  return std::visit([](const auto &value) { return Json(value); }, extent);
}

static Json write(const Formula &formula) {
  return {{"constant", formula.constant},
          {"factors", formula.factors},
          {"divisor", formula.divisor}};
}

static Json write(const PagedRead &read) {
  Json json = {{"block_table", read.blockTable}, {"seq_lens", read.seqLens}};
  if (read.queryStartLoc)
    json["query_start_loc"] = *read.queryStartLoc;
  if (read.queryRows)
    json["query_rows"] = write(*read.queryRows);
  if (read.window)
    json["window"] = *read.window;
  json["raw_chunk"] = read.rawChunk;
  return json;
}

static Json write(const View &view) {
  return {{"view",
           {{"base", view.base},
            {"offsets", view.offsets},
            {"dimensions", view.dimensions},
            {"steps", view.steps}}}};
}

static Json write(const Temporary &temporary) {
  return {{"scratch_offset", write(temporary.offset)}};
}

static Json write(const Constant &constant) {
  std::string digits;
  for (const uint8_t byte : constant.bytes)
    digits.append({hexDigits[byte >> 4], hexDigits[byte & 15]});
  return {{"hex_bytes", digits}};
}

static Json write(const Tensor &tensor) {
  Json json = {{"name", tensor.name},
               {"dtype", tensor.dtype},
               {"shape", writeEach(tensor.shape)},
               {"access", accessSpellings[static_cast<size_t>(tensor.access)]},
               {"alignment", tensor.alignment}};
  if (tensor.innerAlignment)
    json["inner_alignment"] = *tensor.innerAlignment;
  if (tensor.cache)
    json["cache"] = {{"format", tensor.cache->format},
                     {"preset", tensor.cache->preset},
                     {"layout", tensor.cache->layout},
                     {"head_dim", tensor.cache->headDim},
                     {"layout_version", tensor.cache->layoutVersion}};
  if (const auto &indices = tensor.indices)
    json["indices"] = {{"slot_mappings", indices->slotWrites},
                       {"slot_reads", indices->slotReads},
                       {"paged_reads", writeEach(indices->pagedReads)}};
  if (const auto &starts = tensor.queryStarts)
    json["query_starts"] = {{"sequences", write(starts->sequences)},
                            {"max_query_len", starts->maxQueryLength}};
  if (const auto &origin = tensor.origin)
    json.update(std::visit([](const auto &it) { return write(it); }, *origin));
  return json;
}

static Json write(const Argument &argument) {
  Json json;
  json["kind"] = argumentKindSpellings[static_cast<size_t>(argument.kind)];
  if (argument.kind == Argument::Kind::Scratch)
    return json;
  json["tensor"] = argument.tensor;
  if (argument.kind != Argument::Kind::Pointer)
    json["dimension"] = argument.dimension;
  return json;
}

static Json write(const Launch &launch) {
  Json json = {{"kernel", launch.kernel},
               {"grid", writeEach(launch.grid)},
               {"workgroup", launch.workgroup},
               {"arguments", writeEach(launch.arguments)},
               {"resources", launch.resources}};
  if (launch.returnsError)
    json["returns_error"] = true;
  if (launch.dynamicLdsBytes != 0)
    json["dynamic_lds_bytes"] = launch.dynamicLdsBytes;
  if (launch.overlaps)
    json["overlaps"] = true;
  return json;
}

static Json write(const Entry &entry) {
  Json json = {{"name", entry.name},
               {"remarks", entry.remarks},
               {"tensors", Json::array()}};
  for (const Tensor &tensor : entry.tensors)
    json[tensor.origin ? "derived_tensors" : "tensors"].push_back(
        write(tensor));
  json["scratch_bytes"] = write(entry.scratchBytes);
  json["scratch_alignment"] = entry.scratchAlignment;
  json["launches"] = writeEach(entry.launches);
  return json;
}

template <typename Range>
static Json writeEach(const Range &items) {
  Json array = Json::array();
  for (const auto &item : items)
    array.push_back(write(item));
  return array;
}

std::string toJson(const Manifest &manifest) {
  Json json = {{"version", manifest.version},
               {"chip", manifest.chip},
               {"code_object", manifest.codeObject}};
  if (const auto &digest = manifest.codeDigest) {
    json["code_bytes"] = digest->bytes;
    json["code_crc32"] = digest->crc32;
  }
  if (!manifest.features.empty())
    json["features"] = manifest.features;
  json["entries"] = writeEach(manifest.entries);
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

} // namespace kvq::bundle
