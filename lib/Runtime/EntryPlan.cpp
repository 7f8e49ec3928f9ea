#include "EntryPlan.h"

#include "Error.h"
#include "kvq/Bundle/DType.h"

#include <algorithm>

namespace kvq::runtime {

using bundle::Argument;

static std::vector<FormatId> spellingsOf(const bundle::CacheFormat &cache) {
  std::vector<FormatId> formats = {identifyFormat(cache.format)};
  if (!cache.preset.empty())
    formats.push_back(identifyFormat("#kvq.format<preset = \"" + cache.preset +
                                     "\", layout = " + cache.layout + ">"));
  return formats;
}

EntryPlan::EntryPlan(const bundle::Entry &entry)
    : entry(entry), tensors(entry.tensors.size()) {
  for (size_t i = 0; i < tensors.size(); ++i)
    tensorNumbers[entry.tensors[i].name] = i;

  for (size_t i = 0; i < tensors.size(); ++i) {
    const bundle::Tensor &tensor = entry.tensors[i];
    tensors[i].dtype = static_cast<KvqDType>(bundle::findDType(tensor.dtype) -
                                             bundle::dtypes.data());
    for (size_t d = 0; d < tensor.shape.size(); ++d)
      if (const auto *name = std::get_if<std::string>(&tensor.shape[d]))
        tensors[i].firstUses[d] =
            firstUses.try_emplace(*name, Dimension{i, d}).first->second;
    if (!tensor.origin)
      ++suppliedCount;
    if (!tensor.cache)
      continue;
    tensors[i].formats = spellingsOf(*tensor.cache);
    if (!tensor.indices)
      continue;
    for (const std::string &name : tensor.indices->slotWrites)
      tensors[i].slotWrites.push_back(tensorNumbers.at(name));
    for (const std::string &name : tensor.indices->slotReads)
      tensors[i].slotReads.push_back(tensorNumbers.at(name));
  }

  for (const bundle::Launch &launch : entry.launches) {
    std::vector<size_t> &numbers = argumentTensors.emplace_back();
    for (const Argument &argument : launch.arguments) {
      numbers.push_back(argument.kind == Argument::Kind::Scratch
                            ? tensors.size()
                            : tensorNumbers.at(argument.tensor));
      if (argument.kind == Argument::Kind::ByteStride)
        tensors[numbers.back()].strideIsArgument.set(argument.dimension);
    }
  }
}

void EntryPlan::shareConstants(Backend &backend) {
  for (size_t i = suppliedCount; i < tensors.size(); ++i)
    if (const auto &origin = entry.tensors[i].origin;
        origin && std::holds_alternative<bundle::Constant>(*origin))
      tensors[i].constant =
          backend.share(std::get<bundle::Constant>(*origin).bytes);
}

void EntryPlan::checkLabel(size_t tensor, const Label &label) const {
  const std::string &name = entry.tensors[tensor].name;
  const auto &cache = entry.tensors[tensor].cache;
  if (!cache)
    return;
  // First, because a newer version may spell its format differently.
  if (label.layoutVersion != cache->layoutVersion)
    refuseTensor(entry.name, name, "its layout has version ",
                 label.layoutVersion, ", but the bundle reads version ",
                 cache->layoutVersion,
                 "; compile it with the kvq that wrote the cache");
  if (std::ranges::count(tensors[tensor].formats, label.id) == 0)
    refuseTensor(entry.name, name, "expected the format ",
                 shortened(cache->format), ", got ", shortened(label.format));
}

} // namespace kvq::runtime
