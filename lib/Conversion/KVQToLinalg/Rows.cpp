#include "Rows.h"

#include "kvq/Dialect/KVQ/IR/CacheGeometry.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {

using Values = ReferenceBuilder::Values;

static Value applyHadamard(ReferenceBuilder &b, Value rows) {
  for (int64_t stride = 1; stride < shapeOf(rows)[1]; stride *= 2) {
    rows = b.generate(shapeOf(rows), b.builder.getF32Type(), [&](ValueRange i) {
      const Value lowColumn = b.withConstant<arith::AndIOp>(i[1], ~stride);
      const Value highColumn = b.withConstant<arith::OrIOp>(i[1], stride);
      const Value low = b.extract(rows, {i[0], lowColumn});
      const Value high = b.extract(rows, {i[0], highColumn});
      const Value isLow =
          b.make<arith::CmpIOp>(arith::CmpIPredicate::eq, i[1], lowColumn);
      const Value sum = b.make<arith::AddFOp>(low, high);
      const Value difference = b.make<arith::SubFOp>(low, high);
      const Value mixed = b.make<arith::SelectOp>(isLow, sum, difference);
      return b.make<arith::MulFOp>(mixed, b.f32(HadamardAttr::stageScale));
    });
  }
  return rows;
}

Value rotateRows(ReferenceBuilder &b, Value rows,
                 RotationAttrInterface rotation) {
  rows = b.convertFloat(rows, b.builder.getF32Type());
  if (!rotation)
    return rows;
  return TypeSwitch<Attribute, Value>(rotation)
      .Case([&](HadamardAttr) { return applyHadamard(b, rows); })
      .DefaultUnreachable("a rotation without a reference");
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
/// in a `type`. One width must divide the other.
static Value recut(ReferenceBuilder &b, Value words, int64_t first,
                   unsigned fromBits, unsigned toBits, int64_t count,
                   Type type) {
  const Type i32 = b.builder.getI32Type();
  auto integerLike = [&](Type element) {
    return b.builder.getIntegerType(element.getIntOrFloatBitWidth());
  };
  return b.generate({shapeOf(words)[0], count}, type, [&](ValueRange i) {
    const Value bit = b.withConstant<arith::MulIOp>(i[1], toBits);
    const Value column = b.withConstant<arith::DivUIOp>(bit, fromBits);
    Value joined = b.integer(i32, 0);
    for (unsigned part = 0; part * fromBits < toBits; ++part) {
      Value word = b.extract(
          words, {i[0], b.withConstant<arith::AddIOp>(column, first + part)});
      word = b.builder.createOrFold<arith::BitcastOp>(
          integerLike(word.getType()), word);
      joined = b.builder.createOrFold<arith::OrIOp>(
          b.withConstant<arith::ShLIOp>(resize(b, word, 32), part * fromBits),
          joined);
    }
    if (toBits < fromBits) {
      const Value shift = b.make<arith::IndexCastUIOp>(
          i32, b.withConstant<arith::RemUIOp>(bit, fromBits));
      joined = b.withConstant<arith::AndIOp>(
          b.make<arith::ShRUIOp>(joined, shift), (1 << toBits) - 1);
    }
    return b.builder.createOrFold<arith::BitcastOp>(
        type, resize(b, joined, type.getIntOrFloatBitWidth()));
  });
}

static Value concatenateColumns(ReferenceBuilder &b, ValueRange parts) {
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

Value encodeRows(ReferenceBuilder &b, Value rows,
                 EncodingAttrInterface encoding) {
  const EncodedRows encoded =
      encoding.encode(b, b.convertFloat(rows, b.builder.getF32Type()));
  const auto bytes = getRowPartBytes(encoding, shapeOf(rows)[1]);
  const Type i8 = b.builder.getI8Type();
  Values parts = {
      recut(b, encoded.codes, 0, encoding.getBits(), 8, bytes[0], i8)};
  for (auto [index, field] : llvm::enumerate(encoded.fields))
    parts.push_back(recut(b, field, 0,
                          getElementTypeOrSelf(field).getIntOrFloatBitWidth(),
                          8, bytes[index + 1], i8));
  return concatenateColumns(b, parts);
}

Value decodeRows(ReferenceBuilder &b, Value bytes,
                 EncodingAttrInterface encoding, int64_t headDim) {
  const auto partBytes = getRowPartBytes(encoding, headDim);
  const Value codes = recut(b, bytes, 0, 8, encoding.getBits(), headDim,
                            b.builder.getI32Type());
  Values fields;
  int64_t first = 0;
  for (const Field &field : encoding.getFields(headDim)) {
    first += partBytes[fields.size()];
    fields.push_back(recut(b, bytes, first, 8,
                           field.type.getIntOrFloatBitWidth(), field.count,
                           field.type));
  }

  const Value levels = b.lookup(codes, encoding.getLevels(headDim));
  auto [scale, offset] = encoding.decodeFactors(b, fields);
  if (encoding.normalizesLevels())
    scale = b.divide(scale, levelNorm(b, levels));
  const Value rows = b.make<arith::MulFOp>(levels, b.broadcast(scale, levels));
  return offset ? b.make<arith::AddFOp>(rows, b.broadcast(offset, rows)) : rows;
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

Value readSlot(ReferenceBuilder &b, CacheType type, Value storage, Slot slot,
               Side side) {
  const CacheGeometry geometry(type);
  Values parts;
  for (const Section &section : geometry.sections(side))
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
  const CacheGeometry geometry(type);
  auto writeHead = [&](Value head, ValueRange before) {
    Values current = before;
    int64_t first = 0;
    for (const Section &section : geometry.sections(side)) {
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

} // namespace mlir::kvq
