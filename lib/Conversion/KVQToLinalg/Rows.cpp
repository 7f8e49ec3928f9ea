#include "Rows.h"

#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <numeric>

namespace mlir::kvq {

using Values = ReferenceBuilder::Values;

Value rotateRows(ReferenceBuilder &b, Value rows,
                 RotationAttrInterface rotation, bool inverse) {
  rows = b.convertFloat(rows, b.builder.getF32Type());
  return rotation ? rotation.getMap(shapeOf(rows)[1]).apply(b, rows, inverse)
                  : rows;
}

static Value resize(ReferenceBuilder &b, Value integer, unsigned bits) {
  const unsigned from = integer.getType().getIntOrFloatBitWidth();
  const Type type = b.builder.getIntegerType(bits);
  if (from == bits)
    return integer;
  return from < bits ? b.make<arith::ExtUIOp>(type, integer)
                     : b.make<arith::TruncIOp>(type, integer);
}

/// Reads each row of `words`, from column `first` on, as an LSB-first stream of
/// `fromBits` a word, and cuts it into `count` elements of `toBits`, each held
/// in a `type`.
static Value recut(ReferenceBuilder &b, Value words, int64_t first,
                   unsigned fromBits, unsigned toBits, int64_t count,
                   Type type) {
  const Type i32 = b.builder.getI32Type();
  auto integerLike = [&](Type element) {
    return b.builder.getIntegerType(element.getIntOrFloatBitWidth());
  };
  const unsigned largestShift = fromBits - std::gcd(fromBits, toBits);
  const bool straddles = fromBits % toBits != 0 && toBits % fromBits != 0;
  return b.generate({shapeOf(words)[0], count}, type, [&](ValueRange i) {
    const Value bit = b.withConstant<arith::MulIOp>(i[1], toBits);
    const Value column = b.withConstant<arith::DivUIOp>(bit, fromBits);
    Value joined = b.integer(i32, 0);
    for (unsigned part = 0; part * fromBits < largestShift + toBits; ++part) {
      Value at = b.withConstant<arith::AddIOp>(column, first + part);
      if (straddles)
        at = b.withConstant<arith::MinUIOp>(at, shapeOf(words)[1] - 1);
      Value word = b.extract(words, {i[0], at});
      word = b.builder.createOrFold<arith::BitcastOp>(
          integerLike(word.getType()), word);
      joined = b.builder.createOrFold<arith::OrIOp>(
          b.withConstant<arith::ShLIOp>(resize(b, word, 32), part * fromBits),
          joined);
    }
    if (largestShift > 0) {
      const Value shift = b.make<arith::IndexCastUIOp>(
          i32, b.withConstant<arith::RemUIOp>(bit, fromBits));
      joined = b.withConstant<arith::AndIOp>(
          b.make<arith::ShRUIOp>(joined, shift), (1 << toBits) - 1);
    }
    return b.builder.createOrFold<arith::BitcastOp>(
        type, resize(b, joined, type.getIntOrFloatBitWidth()));
  });
}

Value concatenateColumns(ReferenceBuilder &b, ValueRange parts) {
  if (parts.size() == 1)
    return parts.front();
  int64_t columns = 0;
  for (const Value part : parts)
    columns += shapeOf(part)[1];
  Value joined = b.empty(RankedTensorType::get({shapeOf(parts[0])[0], columns},
                                               getElementTypeOrSelf(parts[0])));
  MLIRContext *context = b.builder.getContext();
  int64_t column = 0;
  for (const Value part : parts) {
    joined = b.make<tensor::InsertSliceOp>(
        part, joined, getAsIndexOpFoldResult(context, {0, column}),
        getAsIndexOpFoldResult(context, shapeOf(part)),
        getAsIndexOpFoldResult(context, {1, 1}));
    column += shapeOf(part)[1];
  }
  return joined;
}

/// A plane's word holds the `bits` of four pairs of codes in each of its bytes.
static int64_t eightsPerWord(unsigned bits) { return 4 / bits; }

/// The bytes of the plane that holds `bits` of each code, from bit `first` on.
static Value toPlane(ReferenceBuilder &b, Value codes, unsigned first,
                     unsigned bits) {
  codes = b.map(codes, b.empty(codes.getType()), [&](ValueRange x) {
    return b.withConstant<arith::AndIOp>(
        b.withConstant<arith::ShRUIOp>(x[0], first), (1 << bits) - 1);
  });
  return recut(b, b.transposeColumns(codes, 4, eightsPerWord(bits), 2), 0, bits,
               8, shapeOf(codes)[1] * bits / 8, b.builder.getI8Type());
}

static Value fromPlane(ReferenceBuilder &b, Value bytes, int64_t first,
                       unsigned bits, int64_t count) {
  return b.transposeColumns(
      recut(b, bytes, first, 8, bits, count, b.builder.getI32Type()),
      eightsPerWord(bits), 4, 2);
}

Value encodeRows(ReferenceBuilder &b, Value rows,
                 EncodingAttrInterface encoding) {
  const EncodedRows encoded = encoding.encode(
      b, b.convertFloat(rows, b.builder.getF32Type()), shapeOf(rows)[1]);
  const auto bytes = getSectionBytes(encoding, shapeOf(rows)[1]);
  const Type i8 = b.builder.getI8Type();
  Values parts = {
      encoding.hasBitPlanes()
          ? toPlane(b, encoded.codes, 0, 2)
          : recut(b, encoded.codes, 0, encoding.getBits(), 8, bytes[0], i8)};
  for (auto [index, field] : llvm::enumerate(encoded.fields))
    parts.push_back(recut(b, field, 0,
                          getElementTypeOrSelf(field).getIntOrFloatBitWidth(),
                          8, bytes[index + 1], i8));
  if (encoding.hasBitPlanes())
    parts.push_back(toPlane(b, encoded.codes, 2, 1));
  return concatenateColumns(b, parts);
}

static Value readCodes(ReferenceBuilder &b, Value bytes,
                       EncodingAttrInterface encoding, int64_t headDim) {
  if (!encoding.hasBitPlanes())
    return recut(b, bytes, 0, 8, encoding.getBits(), headDim,
                 b.builder.getI32Type());
  const Value low = fromPlane(b, bytes, 0, 2, headDim);
  const Value high =
      fromPlane(b, bytes, shapeOf(bytes)[1] - headDim / 8, 1, headDim);
  return b.map(high, low, [&](ValueRange x) {
    return b.make<arith::OrIOp>(b.withConstant<arith::ShLIOp>(x[0], 2), x[1]);
  });
}

Value decodeRows(ReferenceBuilder &b, Value bytes,
                 EncodingAttrInterface encoding, int64_t headDim) {
  const auto sectionBytes = getSectionBytes(encoding, headDim);
  EncodedRows encoded{readCodes(b, bytes, encoding, headDim)};
  int64_t first = 0;
  SmallVector<Field> fields = encoding.getFields(headDim);
  fields.pop_back_n(encoding.hasBitPlanes() ? 1 : 0);
  for (const Field &field : fields) {
    first += sectionBytes[encoded.fields.size()];
    encoded.fields.push_back(recut(b, bytes, first, 8,
                                   field.type.getIntOrFloatBitWidth(),
                                   field.count, field.type));
  }
  return decodeRows(b, encoding, encoded, headDim);
}

/// The storage's subscripts for one byte of a section. They count through a
/// dense block; run-time strides come in when the tensor gets its buffer.
static Values locate(ReferenceBuilder &b, Value storage, const Section &section,
                     Slot slot, Value head, Value byte) {
  Value offset = b.withConstant<arith::AddIOp>(byte, section.offset);
  offset = b.make<arith::AddIOp>(
      offset, b.withConstant<arith::MulIOp>(head, section.headStride));
  offset = b.make<arith::AddIOp>(
      offset,
      b.withConstant<arith::MulIOp>(slot.position, section.tokenStride));
  const int64_t heads = shapeOf(storage)[2];
  const int64_t slotBytes = shapeOf(storage)[3];
  const Value row = b.withConstant<arith::DivUIOp>(offset, slotBytes);
  return {slot.block, b.withConstant<arith::DivUIOp>(row, heads),
          b.withConstant<arith::RemUIOp>(row, heads),
          b.withConstant<arith::RemUIOp>(offset, slotBytes)};
}

static SmallVector<Section> listSections(CacheType type, Side side) {
  const CacheGeometry geometry(type);
  SmallVector<Section> sections;
  for (const size_t part : llvm::seq(type.getParts(side).size()))
    llvm::append_range(sections, geometry.sections(side, part));
  return sections;
}

Value readSlot(ReferenceBuilder &b, CacheType type, Value storage, Slot slot,
               Side side) {
  Values parts;
  for (const Section &section : listSections(type, side))
    parts.push_back(b.generate({type.getKvHeads(), section.bytes},
                               b.builder.getI8Type(), [&](ValueRange i) {
                                 return b.extract(storage,
                                                  locate(b, storage, section,
                                                         slot, i[0], i[1]));
                               }));
  return concatenateColumns(b, parts);
}

Value writeSlot(ReferenceBuilder &b, CacheType type, Value storage, Slot slot,
                Side side, Value bytes) {
  auto writeHead = [&](Value head, ValueRange before) {
    Values current = before;
    int64_t first = 0;
    for (const Section &section : listSections(type, side)) {
      auto writeByte = [&](Value byte, ValueRange state) -> Values {
        const Value data = b.extract(
            bytes, {head, b.withConstant<arith::AddIOp>(byte, first)});
        return {b.make<tensor::InsertOp>(
            data, state[0], locate(b, storage, section, slot, head, byte))};
      };
      current = b.repeat(b.index(section.bytes), current, writeByte);
      first += section.bytes;
    }
    return current;
  };
  return b.repeat(b.index(type.getKvHeads()), storage, writeHead)[0];
}

Value sliceColumns(ReferenceBuilder &b, Value rows, int64_t first,
                   int64_t count) {
  if (count == shapeOf(rows)[1])
    return rows;
  return b.generate(
      {shapeOf(rows)[0], count}, getElementTypeOrSelf(rows), [&](ValueRange i) {
        return b.extract(rows,
                         {i[0], b.withConstant<arith::AddIOp>(i[1], first)});
      });
}

} // namespace mlir::kvq
