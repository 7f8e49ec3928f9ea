#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"
#include "kvq/Support/Limits.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {

static LogicalResult verifyExtent(function_ref<InFlightDiagnostic()> emitError,
                                  StringRef name, int64_t extent,
                                  int64_t largest) {
  if (extent >= 1 && extent <= largest)
    return success();
  return emitError() << "expected " << name << " from 1 to " << largest
                     << ", but got " << extent;
}

static SmallVector<RowPart, 1> listParts(FormatAttr format, Side side,
                                         int64_t channels) {
  SmallVector<RowPart, 1> parts;
  if (const EncodingAttrInterface encoding = format.getEncoding(side);
      encoding && channels != 0)
    parts.push_back({0, channels, encoding, format.getRotation(side)});
  if (side == Side::Value)
    return parts;
  int64_t first = 0;
  for (const PartAttr part : format.getKeyParts()) {
    parts.push_back(
        {first, part.getChannels(), part.getEncoding(), part.getRotation()});
    first += part.getChannels();
  }
  return parts;
}

static LogicalResult verifyPart(function_ref<InFlightDiagnostic()> emitError,
                                const RowPart &part) {
  return success(
      succeeded(part.encoding.verifyHeadDim(emitError, part.channels)) &&
      (!part.rotation ||
       succeeded(part.rotation.verifyHeadDim(emitError, part.channels))));
}

LogicalResult PartAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                               int64_t channels, EncodingAttrInterface encoding,
                               RotationAttrInterface rotation) {
  if (failed(verifyExtent(emitError, "channels", channels, limits::headDim)))
    return failure();
  if (encoding.learnsLevels())
    return emitError() << "expected learned centroids only for a whole key or "
                          "value, but got them for a part";
  return verifyPart(emitError, {0, channels, encoding, rotation});
}

LogicalResult CacheType::verify(function_ref<InFlightDiagnostic()> emitError,
                                FormatAttr format, int64_t blockSize,
                                int64_t kvHeads, int64_t headDim,
                                std::optional<int64_t> valueDim) {
  const int64_t valueChannels = valueDim.value_or(headDim);
  if (failed(verifyExtent(emitError, "block_size", blockSize,
                          limits::blockSize)) ||
      failed(verifyExtent(emitError, "kv_heads", kvHeads, limits::heads)) ||
      failed(verifyExtent(emitError, "head_dim", headDim, limits::headDim)) ||
      failed(
          verifyExtent(emitError, "value_dim", valueChannels, limits::headDim)))
    return failure();
  const int64_t shared = format.isLatent() ? valueChannels : 0;
  if (shared > headDim)
    return emitError() << "expected a latent's value_dim within its head_dim, "
                       << headDim << ", but got " << shared;
  int64_t end = shared;
  for (const RowPart &part : listParts(format, Side::Key, headDim - shared)) {
    if (failed(verifyPart(emitError, part)))
      return failure();
    end += part.channels;
  }
  if (end != headDim)
    return emitError() << "expected a head_dim of " << end
                       << ", the channels of the key's parts, but got "
                       << headDim;
  const FormatFields fields = format.getFields();
  if (const int64_t turning =
          fields.ropeChannels != 0 ? fields.ropeChannels : headDim;
      fields.rope != RopePairs::None && (turning % 2 != 0 || turning > headDim))
    return emitError() << "expected an even number of rope_channels, up to "
                       << headDim << ", but got " << turning;
  if (const int64_t widest =
          std::max(fields.key.hasMatrix ? headDim - shared : 0,
                   fields.value.hasMatrix ? valueChannels : 0);
      widest > limits::denseHeadDim)
    return emitError() << "expected a head size of at most "
                       << limits::denseHeadDim
                       << " for a dense matrix, but got " << widest;
  return verifyPart(emitError,
                    listParts(format, Side::Value, valueChannels).front());
}

int64_t CacheType::getChannels(Side side) const {
  const int64_t values = getValueDim().value_or(getHeadDim());
  if (side == Side::Value)
    return values;
  return getHeadDim() - (getFormat().isLatent() ? values : 0);
}

SmallVector<RowPart, 1> CacheType::getParts(Side side) const {
  return listParts(getFormat(), side, getChannels(side));
}

int64_t CacheType::getRopeChannels() const {
  const FormatFields format = getFormat().getFields();
  if (format.rope == RopePairs::None)
    return 0;
  return format.ropeChannels != 0 ? format.ropeChannels : getHeadDim();
}

CacheType CacheType::getRawType(Type element) const {
  const SideFields plain{FloatEncodingAttr::get(element)};
  const FormatFields fields{
      .key = plain, .value = plain, .isLatent = getFormat().isLatent()};
  return get(getContext(), FormatAttr::get(getContext(), fields),
             /*blockSize=*/1, getKvHeads(), getHeadDim(), getValueDim());
}

RankedTensorType CacheType::getStorageType() const {
  return RankedTensorType::get({ShapedType::kDynamic, getBlockSize(),
                                getKvHeads(), CacheGeometry(*this).slotBytes()},
                               IntegerType::get(getContext(), 8));
}

LogicalResult
QuantizedType::verify(function_ref<InFlightDiagnostic()> emitError,
                      ArrayRef<int64_t> shape, EncodingAttrInterface encoding) {
  if (shape.size() != 3)
    return emitError() << "expected 3 dimensions (tokens, heads, head size), "
                       << "but got " << shape.size();
  if (ShapedType::isDynamicShape(shape.drop_front()))
    return emitError() << "expected static heads and head size, but got '?'";
  if (failed(verifyExtent(emitError, "heads", shape[1], limits::heads)) ||
      failed(verifyExtent(emitError, "a head size", shape[2], limits::headDim)))
    return failure();
  if (encoding.learnsLevels())
    return emitError() << "expected learned centroids only in a cache, whose "
                          "ops take them, but got "
                       << encoding;
  return encoding.verifyHeadDim(emitError, shape[2]);
}

RankedTensorType QuantizedType::getStorageType() const {
  SmallVector<int64_t> shape(getShape());
  shape.back() = llvm::sum_of(getSectionBytes(getEncoding(), shape.back()));
  return RankedTensorType::get(shape, IntegerType::get(getContext(), 8));
}

Type getStorageType(Type type) {
  return TypeSwitch<Type, Type>(type)
      .Case<CacheType, QuantizedType>(
          [](auto encoded) { return encoded.getStorageType(); })
      .Default(type);
}

} // namespace mlir::kvq
