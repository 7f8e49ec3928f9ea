// Distributes the decoders, which turn packed codes into f16.

#include "Distribution.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace mlir::kvq::tile {

static SmallVector<uint32_t> halfBits(ArrayRef<float> levels) {
  return llvm::map_to_vector(levels, [](float level) -> uint32_t {
    APFloat half(level);
    bool inexact = false;
    half.convert(APFloat::IEEEhalf(), APFloat::rmNearestTiesToEven, &inexact);
    return half.bitcastToAPInt().getZExtValue();
  });
}

static Values pairTable(LaneBuilder &b, PairTableOp op, PairTableOp::Adaptor) {
  constexpr int64_t chunks = pairTableBytes / widestAccess;
  Value table = b.ldsAddress(b.kernel.tableNames.at(op));
  Value levels = b.spreadOverLanes(halfBits(op.getLevels()));
  for (int64_t first = 0; first < chunks; first += b.kernel.threads) {
    Value chunk = b.add(b.threadId(), first);
    Value byte = b.div(chunk, chunks / 256);
    Value low = lane::FetchOp::create(b, levels, b.bitAnd(byte, 15));
    Value high = lane::FetchOp::create(b, levels, b.shiftRight(byte, 4));
    Value pair = b.bitOr(low, b.shiftLeft(high, 16));
    b.when(b.less(chunk, chunks), [&] {
      b.storeRun(b.splat(pair, 4),
                 b.offsetBy(table, b.mul(chunk, widestAccess)), 4,
                 b.getI32Type(), widestAccess);
    });
  }
  gpu::BarrierOp::create(b);
  return {table};
}

/// One dot product both picks the byte and scales it to its row of the table.
static Value lookUpPair(LaneBuilder &b, Value table, Value word, int64_t byte) {
  Value bank = b.mul(b.bitAnd(b.threadId(), ldsBanks - 1), 4);
  Value offset =
      lane::ByteDotOp::create(b, word, b.i32(ldsBanks * 4 << (8 * byte)), bank);
  return b.extract(b.loadRun(b.offsetBy(table, offset), 1, b.getI32Type(), 4),
                   0);
}

/// One byte of the f16 level of the low nibble of each of a word's bytes.
static Value permuteLevelByte(LaneBuilder &b, ArrayRef<uint32_t> levels,
                              Value word, unsigned levelByte) {
  std::array<uint32_t, 4> table{};
  for (auto [code, level] : llvm::enumerate(levels))
    table[code / 4] |= (level >> (8 * levelByte) & 0xFF) << (code % 4 * 8);
  if (table == std::array<uint32_t, 4>{})
    return b.i32(0);
  Value index = b.bitAnd(word, 0x07070707);
  auto pickFrom = [&](size_t first) {
    Value low = b.i32(table[first]);
    return lane::PermuteBytesOp::create(b, low, b.i32(table[first + 1]), index);
  };
  Value lowCodes = pickFrom(0);
  Value highCodes = pickFrom(2);
  Value byTopBit =
      b.bitOr(b.bitAnd(b.shiftRight(word, 1), 0x04040404), 0x03020100);
  return lane::PermuteBytesOp::create(b, lowCodes, highCodes, byTopBit);
}

static Value permutePair(LaneBuilder &b, ArrayRef<uint32_t> levels, Value word,
                         int64_t byte) {
  // Two neighbouring bytes share each interleaving, which CSE finds.
  auto halves = [&](Value nibbles) {
    Value low = permuteLevelByte(b, levels, nibbles, 0);
    Value high = permuteLevelByte(b, levels, nibbles, 1);
    int64_t first = byte & ~1;
    return b.pickBytes(
        {{low, first}, {high, first}, {low, first + 1}, {high, first + 1}});
  };
  Value even = halves(word);
  Value odd = halves(b.shiftRight(word, 4));
  int64_t at = byte % 2 * 2;
  return b.pickBytes({{even, at}, {even, at + 1}, {odd, at}, {odd, at + 1}});
}

static Value scalePair(LaneBuilder &b, Value pair, Value scale) {
  Value halves = vector::BitCastOp::create(
      b, VectorType::get(2, b.getF16Type()), b.vectorOf(pair));
  Value factor = b.splat(b.resize(scale, b.getF16Type()), 2);
  return b.extract(b.pack(b.mul(halves, factor)), 0);
}

/// The two f16 of one byte of codes, as a word.
static Value decodePair(LaneBuilder &b, DecodeOp op, DecodeOp::Adaptor lane,
                        int64_t reg) {
  Value word = b.extract(lane.getCodes(), reg / 4);
  Value scale;
  if (op.getScales())
    scale = b.extract(lane.getScales(),
                      reducedRegister(layoutOf(op.getCodes()), reg,
                                      layoutOf(op.getScales())));
  if (op.getDecoder() == Decoder::HardwareConversion)
    return lane::FromFp4Op::create(b, word, reg % 4, scale ? scale : b.f32(1));
  Value pair = op.getDecoder() == Decoder::PairLut
                   ? lookUpPair(b, lane.getTable(), word, reg % 4)
                   : permutePair(b, halfBits(op.getLevels()), word, reg % 4);
  return scale ? scalePair(b, pair, scale) : pair;
}

/// Brings 16 bits of each of two rows into one word. Four masks and a shift
/// then give four words of f16 subnormals.
static Value maskNibbles(LaneBuilder &b, DecodeOp op, Value codes) {
  const Layout &layout = layoutOf(op);
  Values words;
  for (int64_t reg = 0; reg < layout.registerCount(); reg += 2) {
    int64_t low = reducedRegister(layout, reg, layoutOf(op.getCodes()));
    int64_t high = reducedRegister(layout, reg + 1, layoutOf(op.getCodes()));
    bool sameHalfOffset = low % 2 == high % 2;
    SmallVector<Pick, 4> bytes;
    for (int64_t byte : {low, high}) {
      Value word = b.extract(codes, byte / 4);
      bytes.push_back({word, sameHalfOffset ? byte & 2 : byte % 4});
      bytes.push_back({word, (byte & 2) + 1});
    }
    Value both = b.pickBytes(bytes);
    if (sameHalfOffset && low % 2 == 1)
      both = b.shiftRight(both, 8);
    bool isOdd = layout.coordinateOf(reg).column % 2 == 1;
    words.push_back(b.bitAnd(both, isOdd ? 0x00F000F0 : 0x000F000F));
  }
  return b.vectorOf(words);
}

static Values decode(LaneBuilder &b, DecodeOp op, DecodeOp::Adaptor lane) {
  if (op.getDecoder() == Decoder::BitArithmetic)
    return {maskNibbles(b, op, lane.getCodes())};
  const Layout &codes = layoutOf(op.getCodes());
  const Layout &layout = layoutOf(op);
  Values pairs;
  for (int64_t reg : llvm::seq(codes.registerCount()))
    pairs.push_back(decodePair(b, op, lane, reg));
  return {b.gather(b.vectorOf(pairs), b.getF16Type(), layout.registerCount(),
                   [&](int64_t reg) {
                     return 2 * reducedRegister(layout, reg, codes) +
                            layout.coordinateOf(reg).column % 2;
                   })};
}

void addDecodePatterns(Distribution &distribution) {
  distribution.add(pairTable, decode);
}

} // namespace mlir::kvq::tile
