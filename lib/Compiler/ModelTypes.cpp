// Reads the table of model types.

#include "ModelTypes.h"

#include "ConfigObject.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

namespace mlir::kvq {

namespace json = llvm::json;

/// The table's columns between a type's name and its pattern.
static constexpr ArrayRef<StringRef> sizeColumns[] = {
    spellings::layers,  spellings::hidden,  spellings::queryHeads,
    spellings::kvHeads, spellings::headDim, spellings::window,
    spellings::context};

static json::Value parseDefault(StringRef text) {
  if (text == "?")
    return ConfigObject::unknownDefault;
  return llvm::cantFail(json::parse(text));
}

static void parseDecoder(ArrayRef<StringRef> cells, ModelType &type) {
  for (const ArrayRef<StringRef> keys : sizeColumns) {
    const StringRef cell = cells.consume_front();
    if (cell == "-")
      continue;
    const auto [key, value] =
        cell.contains('=') ? cell.split('=') : std::pair(keys.front(), cell);
    type.defaults[keys.front()] = nullptr;
    type.defaults[key] = parseDefault(value);
  }
  type.pattern = cells.consume_front();
  if (type.pattern.contains('('))
    type.defaults["layer_types"] = nullptr;
  for (StringRef cell : cells) {
    const auto [key, value] = cell.split('=');
    if (cell.consume_front("+"))
      type.traits.push_back(cell);
    else
      type.defaults[key] = value.empty() ? nullptr : parseDefault(value);
  }
  if (type.has("yarn_scale"))
    for (const StringRef key : {"rope_parameters", "rope_scaling"})
      type.defaults[key] = nullptr;
}

/// With the indented lines that continue it.
static StringRef takeRow(StringRef &text) {
  size_t end = text.find('\n');
  while (text.substr(end).starts_with("\n "))
    end = text.find('\n', end + 1);
  const StringRef row = text.take_front(end);
  text = text.drop_front(row.size()).drop_front();
  return row;
}

static llvm::StringMap<ModelType> parseTable() {
  llvm::StringMap<ModelType> types;
  std::string refusal;
  for (StringRef rest = modelTypeTable; !rest.empty();) {
    const StringRef line = takeRow(rest);
    if (line.empty() || line.starts_with("#"))
      continue;
    SmallVector<StringRef> cells;
    llvm::SplitString(line, cells);
    if (cells[0] == "refused:") {
      refusal = llvm::join(llvm::drop_begin(cells), " ");
      continue;
    }
    if (!refusal.empty()) {
      for (const StringRef name : cells)
        types[name] = {.name = name, .refusal = refusal};
      continue;
    }
    ModelType &type = types[cells[0]] = {.name = cells[0]};
    if (cells[1] != "holds") {
      parseDecoder(ArrayRef(cells).drop_front(), type);
      continue;
    }
    type.decoderType = cells[2];
    for (const StringRef trait : ArrayRef(cells).drop_front(3))
      type.traits.push_back(trait.drop_front());
  }
  return types;
}

static const llvm::StringMap<ModelType> &getModelTypes() {
  static const llvm::StringMap<ModelType> types = parseTable();
  return types;
}

const ModelType *findModelType(StringRef name) {
  const auto found = getModelTypes().find(name);
  return found == getModelTypes().end() ? nullptr : &found->second;
}

bool isReadBySomeModelType(StringRef key) {
  return llvm::any_of(getModelTypes(), [&](const auto &entry) {
    return entry.second.defaults.get(key);
  });
}

ModelType ModelType::forOtherType() const {
  ModelType type = *this;
  for (const StringRef key : spellings::keyBias)
    type.defaults.try_emplace(key, nullptr);
  for (const StringRef key :
       {"kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"})
    if (defaults.get("kv_lora_rank"))
      type.defaults[key] = ConfigObject::unknownDefault;
  for (const ArrayRef<StringRef> keys : sizeColumns)
    for (const StringRef key : keys)
      if (json::Value *size = type.defaults.get(key);
          size && !size->getAsNull())
        *size = llvm::is_contained(spellings::context, key)
                    ? json::Value(nullptr)
                    : ConfigObject::unknownDefault;
  return type;
}

} // namespace mlir::kvq
