// Distributes matrix products, running sums and the softmax step.

#include "Distribution.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"

namespace mlir::kvq::tile {

/// The part of a lane vector that one instruction takes, by its first element.
static Value fragmentAt(LaneBuilder &b, Value vector, Value tile,
                        Coordinate origin, int64_t words) {
  int64_t perWord = 4 / byteWidth(getElementTypeOrSelf(tile));
  return b.slice(vector, layoutOf(tile).registerOf(origin) / perWord, words);
}

static SmallVector<Coordinate> fragmentOrigins(const Layout &layout,
                                               int64_t fragmentRegisters) {
  SmallVector<Coordinate> origins;
  for (int64_t reg = 0; reg < layout.registerCount(); reg += fragmentRegisters)
    origins.push_back(layout.coordinateOf(reg));
  return origins;
}

static Value concatenate(LaneBuilder &b, ValueRange vectors) {
  Values elements;
  for (Value vector : vectors)
    for (int64_t i :
         llvm::seq(cast<VectorType>(vector.getType()).getDimSize(0)))
      elements.push_back(b.extract(vector, i));
  return b.vectorOf(elements);
}

/// The k at which each instruction of a product starts.
static SmallVector<int64_t> depthOrigins(const Layout &rhs,
                                         const MatrixInstruction &instruction) {
  SmallVector<int64_t> depths;
  for (Coordinate at : fragmentOrigins(rhs, instruction.rhs.registerCount()))
    if (at.column == 0)
      depths.push_back(at.row);
  return depths;
}

static bool isLeftOut(std::optional<uint64_t> columns, Coordinate origin) {
  return columns && std::cmp_greater_equal(origin.column, *columns);
}

static Value isSecondCopy(LaneBuilder &b,
                          const MatrixInstruction &instruction) {
  return b.less(b.i32(0), b.bitAnd(b.threadId(), instruction.copyLaneMask()));
}

/// For a paired instruction, gives each element a word of its own. The half
/// that meets the other copy's row is zero.
static Value spreadOverPairs(LaneBuilder &b, Value words,
                             const MatrixInstruction &instruction) {
  // A selector for two bytes of the second operand.
  constexpr int64_t zeros = 0x0404;
  Value isOdd = isSecondCopy(b, instruction);
  Values spreadOut;
  for (int64_t index : llvm::seq(instruction.rhs.registerCount())) {
    int64_t bytes = index % 2 == 0 ? 0x0100 : 0x0302;
    spreadOut.push_back(lane::PermuteBytesOp::create(
        b, b.extract(words, index / 2), b.i32(0),
        b.select(isOdd, b.i32(bytes << 16 | zeros), zeros << 16 | bytes)));
  }
  return b.vectorOf(spreadOut);
}

static Values matmul(LaneBuilder &b, MatmulOp op, MatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  int64_t sumCount = instruction.result.registerCount();
  SmallVector<Coordinate> origins = fragmentOrigins(layoutOf(op), sumCount);
  Values sums = llvm::map_to_vector(origins, [&](Coordinate at) {
    return fragmentAt(b, lane.getAddend(), op, at, sumCount);
  });
  // Depth is outermost, so that neighbouring instructions are independent.
  for (int64_t depth : depthOrigins(layoutOf(op.getRhs()), instruction))
    for (auto [at, sum] : llvm::zip(origins, sums)) {
      if (isLeftOut(op.getColumns(), at))
        continue;
      Value lhs = fragmentAt(b, lane.getLhs(), op.getLhs(), {at.row, depth},
                             instruction.lhs.registerCount() / 2);
      Value rhs = fragmentAt(b, lane.getRhs(), op.getRhs(), {depth, at.column},
                             instruction.rhs.registerCount() / 2);
      if (instruction.isPaired())
        rhs = spreadOverPairs(b, rhs, instruction);
      sum = lane::MmaOp::create(b, instruction.onChip().name, lhs, rhs, sum,
                                ValueRange(),
                                getElementTypeOrSelf(op.getLhs()).isBF16());
    }
  return {concatenate(b, sums)};
}

static int32_t bytesTo(LdsType buffer, Coordinate at) {
  return static_cast<int32_t>(byteWidth(buffer.getElement()) *
                              collect(buffer.getAddressBits(), at));
}

/// The index that the matrix unit takes as its `index`th along an axis.
static int64_t findTaken(LdsType buffer, Axis axis, int64_t index) {
  int64_t taken = 0;
  for (auto [place, position] : llvm::enumerate(orderAlong(buffer, axis)))
    taken |= (index >> place & 1) << position;
  return taken;
}

static Values ldsMatmul(LaneBuilder &b, LdsMatmulOp op,
                        LdsMatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  LdsType lhs = op.getLhs().getType();
  auto rhs = dyn_cast<LdsType>(op.getRhs().getType());
  SmallVector<int32_t> lhsOffsets;
  SmallVector<int32_t> rhsOffsets;
  int64_t depth = op.getTransposed() ? lhs.getRows() : lhs.getColumns();
  auto bytesToColumn = [&](int64_t index) {
    return bytesTo(lhs, {0, findTaken(lhs, Axis::Column, index)});
  };
  for (int64_t k = 0; k < depth; k += instruction.k()) {
    lhsOffsets.push_back(op.getTransposed() ? bytesTo(lhs, {k, 0})
                                            : bytesToColumn(k));
    if (rhs)
      rhsOffsets.push_back(bytesTo(rhs, {findTaken(rhs, Axis::Row, k), 0}));
  }
  Value right = lane.getRhs();
  if (rhs)
    right = b.add(b.addressOf(right),
                  b.mul(b.div(b.waveId(), groupWaves),
                        bytesTo(rhs, {0, groupWaves * instruction.n()})));
  Value left = b.addressOf(lane.getLhs());
  if (int64_t rows = spread(layoutOf(op).waves, groupWaves).row)
    left = b.add(left,
                 b.mul(b.div(b.waveId(), groupWaves), bytesTo(lhs, {0, rows})));
  int32_t stride =
      op.getTransposed() ? bytesToColumn(swizzledRowBytes / 2) : widestAccess;
  bool startsAtZero = matchPattern(op.getAddend(), m_AnyZeroFloat());
  auto type = cast<VectorType>(lane.getAddend().getType());
  if (instruction.takesBytes) {
    Value sums = arith::SIToFPOp::create(
        b, type,
        lane::LdsMmaOp::create(b, type.clone(b.getI32Type()), left, right,
                               /*addend=*/Value(), lhsOffsets, rhsOffsets));
    return {startsAtZero ? sums : b.add(sums, lane.getAddend())};
  }
  // The tile's register for each of the instruction's.
  const Layout &layout = layoutOf(op);
  auto places =
      llvm::map_to_vector(llvm::seq(layout.registerCount()), [&](int64_t reg) {
        Coordinate at = layout.coordinateOf(reg);
        if (op.getTransposed())
          at.row = findTaken(lhs, Axis::Column, at.row);
        return layout.registerOf(at);
      });
  Value addend;
  if (!startsAtZero)
    addend = b.gather(lane.getAddend(), b.getF32Type(), std::ssize(places),
                      [&](int64_t reg) { return places[reg]; });
  Value sums = lane::LdsMmaOp::create(
      b, type, left, right, addend, lhsOffsets, rhsOffsets, stride,
      op.getTransposed(), /*blocks=*/false, lhs.getElement().isBF16());
  return {b.gather(sums, b.getF32Type(), std::ssize(places), [&](int64_t reg) {
    return llvm::find(places, reg) - places.begin();
  })};
}

/// This is the transpose of the lanes' product, whose left operand is in LDS.
static Values groupMatmul(LaneBuilder &b, GroupMatmulOp op,
                          GroupMatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  LdsType rhs = op.getRhs().getType();
  SmallVector<int64_t> rows;
  SmallVector<int64_t> depths;
  for (Coordinate at : fragmentOrigins(layoutOf(op.getLhs()),
                                       instruction.lhs.registerCount())) {
    if (at.column == 0)
      rows.push_back(at.row);
    if (at.row == 0)
      depths.push_back(at.column);
  }
  int64_t sumCount = instruction.result.registerCount();
  SmallVector<Coordinate> origins = fragmentOrigins(layoutOf(op), sumCount);
  Values sums = llvm::map_to_vector(origins, [&](Coordinate at) {
    return fragmentAt(b, lane.getAddend(), op, at, sumCount);
  });
  bool startsAtZero = matchPattern(op.getAddend(), m_AnyZeroFloat());

  auto multiply = [&](ArrayRef<int64_t> someRows,
                      ArrayRef<int64_t> someDepths) {
    Values words;
    SmallVector<Value *> changed;
    for (int64_t row : someRows) {
      for (int64_t depth : someDepths)
        words.push_back(fragmentAt(b, lane.getLhs(), op.getLhs(), {row, depth},
                                   instruction.lhs.registerCount() / 2));
      for (int64_t column = 0; column < rhs.getColumns();
           column += instruction.n())
        changed.push_back(
            &sums[layoutOf(op).registerOf({row, column}) / sumCount]);
    }
    Value addend = concatenate(b, Values(llvm::make_pointee_range(changed)));
    Value result = lane::LdsMmaOp::create(
        b, addend.getType(), b.addressOf(lane.getRhs()), concatenate(b, words),
        startsAtZero && someDepths.front() == 0 ? Value() : addend,
        llvm::map_to_vector(
            someDepths,
            [&](int64_t depth) { return bytesTo(rhs, {depth, 0}); }),
        /*rhs_offsets=*/{}, bytesTo(rhs, {0, instruction.n()}),
        /*transposed=*/rhs.getOrder().front().axis == Axis::Column,
        /*blocks=*/true, rhs.getElement().isBF16());
    for (auto [index, sum] : llvm::enumerate(changed))
      *sum = b.slice(result, index * sumCount, sumCount);
  };
  // The operands of one op must all be in registers at once, of which the most
  // queries leave the fewest.
  const size_t mostInstructions = rhs.getColumns() < 64 ? 8 : 4;
  size_t deep = std::min(depths.size(), mostInstructions);
  size_t high = std::min(rows.size(), mostInstructions / deep);
  for (size_t row = 0; row < rows.size(); row += high)
    for (size_t depth = 0; depth < depths.size(); depth += deep)
      multiply(ArrayRef(rows).slice(row, high),
               ArrayRef(depths).slice(depth, deep));
  return {concatenate(b, sums)};
}

/// The E8M0 of a power of two.
static Value exponentOf(LaneBuilder &b, Value scale) {
  return b.shiftRight(b.reinterpret(scale, b.getI32Type()), 23);
}

static Values scaledMatmul(LaneBuilder &b, ScaledMatmulOp op,
                           ScaledMatmulOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  Value termTile = op.getTerms().front();
  int64_t rhsWords = instruction.rhs.registerCount() / 4;
  int64_t termsAtOnce =
      llvm::divideCeil(instruction.k(), layoutOf(termTile).extent(Axis::Row));
  int64_t termWords = rhsWords / termsAtOnce;
  Values terms(lane.getTerms());
  // Where the lanes hold the columns twice, each copy takes half the terms.
  int64_t copies =
      instruction.native && std::ssize(terms) > termsAtOnce ? 2 : 1;
  while (terms.size() % (termsAtOnce * copies) != 0)
    terms.push_back(b.materialize(terms.front().getType(), 0));
  if (copies > 1) {
    Value isSecond = isSecondCopy(b, instruction);
    Values laterTerms(ArrayRef(terms).take_back(terms.size() / copies));
    terms.truncate(laterTerms.size());
    for (auto [term, later] : llvm::zip(terms, laterTerms))
      term = b.select(isSecond, later, term);
  }
  auto exponentAt = [&](Value scales, Value tile, Coordinate at) {
    return exponentOf(b, b.extract(scales, layoutOf(tile).registerOf(at)));
  };

  int64_t sumCount = instruction.result.registerCount();
  SmallVector<Coordinate> origins = fragmentOrigins(layoutOf(op), sumCount);
  Values sums(origins.size(),
              b.materialize(laneType(sumCount, b.getF32Type()), 0));
  for (int64_t depth : depthOrigins(layoutOf(termTile), instruction))
    for (size_t first = 0; first < terms.size(); first += termsAtOnce)
      for (auto [at, sum] : llvm::zip(origins, sums)) {
        if (isLeftOut(op.getColumns(), at))
          continue;
        Value lhs =
            fragmentAt(b, lane.getCodes(), op.getCodes(), {at.row, depth / 2},
                       instruction.lhs.registerCount() / 8);
        Values parts;
        for (Value term : ArrayRef(terms).slice(first, termsAtOnce))
          parts.push_back(
              fragmentAt(b, term, termTile, {depth, at.column}, termWords));
        Value rhs = concatenate(b, parts);
        Values scales{
            exponentAt(lane.getScales(), op.getScales(), {at.row, depth / 32}),
            exponentAt(lane.getTermScales(), op.getTermScales(),
                       {depth / 32, at.column})};
        sum = lane::MmaOp::create(b, instruction.onChip().name, lhs, rhs, sum,
                                  scales);
      }
  Value scores = concatenate(b, sums);
  if (copies == 1)
    return {scores};
  // One by one, each exchange is part of its addition and stays out of LDS.
  Values added;
  for (int64_t reg : llvm::seq(layoutOf(op).registerCount())) {
    Value own = b.vectorOf(b.extract(scores, reg));
    added.push_back(b.add(own, b.exchange(own, instruction.copyLaneMask())));
  }
  return {concatenate(b, added)};
}

static Values scaledSums(LaneBuilder &b, ScaledSumsOp op,
                         ScaledSumsOp::Adaptor lane) {
  const MatrixInstruction &instruction =
      *findMatrixInstruction(op.getInstruction());
  auto type = cast<LdsType>(op.getCodes().getType());
  Layout addressed = op.getAddressed();
  int64_t bytes = instruction.m() / 2;
  std::map<int64_t, Values> codes;
  lane::SyncOp::create(b);
  forEachLdsRun(
      b, lane.getCodes(), placementOf(type), addressed,
      [](Coordinate) { return true; },
      [&](Value address, ArrayRef<int64_t> registers) {
        for (int64_t i = 0; i < std::ssize(registers); i += bytes)
          codes[addressed.coordinateOf(registers[i]).column / bytes].push_back(
              lane::LoadTransposedOp::create(
                  b, laneType(bytes, b.getI8Type()),
                  b.addressOf(b.offsetBy(address, i)), /*nibbles=*/true));
      });
  Values scales{exponentOf(b, b.f32(1)),
                exponentOf(b, b.extract(lane.getUnits(), 0))};
  int64_t sumCount = instruction.result.registerCount();
  Values sums;
  for (auto &[block, halves] : codes)
    sums.push_back(lane::MmaOp::create(
        b, instruction.onChip().name, concatenate(b, halves),
        lane.getWeights()[block * lane.getWeights().size() / codes.size()],
        b.slice(lane.getAddend(), block * sumCount, sumCount), scales));
  return {concatenate(b, sums)};
}

static Values squaresByDot(LaneBuilder &b, SquaredNormOp op, Value source) {
  const Layout &from = layoutOf(op.getSource());
  Values sums(layoutOf(op).registerCount(), b.f32(0));
  for (int64_t reg = 0; reg < from.registerCount(); reg += 2) {
    Value word = b.extract(source, reg / 2);
    Value &sum = sums[reducedRegister(from, reg, layoutOf(op))];
    sum = lane::HalfDotOp::create(b, word, word, sum);
  }
  return sums;
}

static Values squaresInF32(LaneBuilder &b, SquaredNormOp op, Value source) {
  const Layout &from = layoutOf(op.getSource());
  Value halves = b.unpack(source, op.getSource().getType());
  // Each half of a word adds to a sum of its own, which shortens their chains.
  Values low(layoutOf(op).registerCount(), b.f32(-0.0));
  Values high(low);
  for (int64_t reg : llvm::seq(from.registerCount())) {
    Value level = b.resize(b.extract(halves, reg), b.getF32Type());
    Value &sum =
        (reg % 2 == 0 ? low : high)[reducedRegister(from, reg, layoutOf(op))];
    sum = b.fma(level, level, sum);
  }
  for (auto [sum, other] : llvm::zip(low, high))
    sum = b.add(sum, other);
  return low;
}

static Values squaresOfBytes(LaneBuilder &b, SquaredNormOp op, Value source) {
  const Layout &from = layoutOf(op.getSource());
  Values sums(layoutOf(op).registerCount(), b.i32(0));
  for (int64_t reg = 0; reg < from.registerCount(); reg += 4) {
    Value word = b.extract(source, reg / 4);
    Value &sum = sums[reducedRegister(from, reg, layoutOf(op))];
    sum = lane::ByteDotOp::create(b, word, word, sum, /*with_signs=*/true);
  }
  for (Value &sum : sums)
    sum = arith::SIToFPOp::create(b, b.getF32Type(), sum);
  return sums;
}

/// Takes the diagonal of the tile times its own transpose. Some of a left
/// operand's registers are a right operand of the same rows.
static Values squaresByProduct(LaneBuilder &b, SquaredNormOp op, Value source) {
  const Layout &from = layoutOf(op.getSource());
  const MatrixInstruction &instruction = *b.kernel.target.normInstruction;
  const Layout &square = instruction.result;
  int64_t lhsRegisters = instruction.lhs.registerCount();
  Value laneRow = b.laneCoordinate(square, Axis::Row);
  Value laneColumn = b.laneCoordinate(square, Axis::Column);

  Values sums;
  for (int64_t sum : llvm::seq(layoutOf(op).registerCount())) {
    int64_t row = layoutOf(op).coordinateOf(sum).row;
    int64_t rowInFragment =
        instruction.lhs.coordinateOf(from.registerOf({row, 0}) % lhsRegisters)
            .row;
    Value product =
        b.materialize(laneType(square.registerCount(), b.getF32Type()), 0);
    for (int64_t first = 0; first < from.registerCount();
         first += lhsRegisters) {
      int64_t own = first + instruction.lhs.registerOf({rowInFragment, 0});
      if (from.coordinateOf(own).row != row)
        continue;
      Value rhs = b.gather(
          source, b.getF16Type(), instruction.rhs.registerCount(),
          [&](int64_t reg) {
            return own + instruction.lhs.registerOf(
                             {0, instruction.rhs.coordinateOf(reg).row});
          });
      product = lane::MmaOp::create(
          b, instruction.name, b.slice(source, first / 2, lhsRegisters / 2),
          rhs, product, ValueRange());
    }
    Value diagonal = b.f32(0);
    for (int64_t reg : llvm::seq(square.registerCount()))
      if (Coordinate at = square.coordinateOf(reg); at.row == rowInFragment) {
        Value isOwn = b.equal(laneRow, b.add(laneColumn, at.column));
        diagonal = b.select(isOwn, b.extract(product, reg), diagonal);
      }
    sums.push_back(diagonal);
  }
  return sums;
}

static Values squaredNorm(LaneBuilder &b, SquaredNormOp op,
                          SquaredNormOp::Adaptor lane) {
  const Layout &from = layoutOf(op.getSource());
  const Target &target = b.kernel.target;
  auto *square = squaresInF32;
  if (op.getSource().getType().getElementType().isInteger())
    square = squaresOfBytes;
  else if (target.hasHalfDot && from.registerOf({0, 1}) == 1)
    square = squaresByDot;
  // A wave's own products are slow between those of its group.
  else if (target.normInstruction && op.getInstruction() && from.waves.empty())
    square = squaresByProduct;
  Values sums = square(b, op, lane.getSource());
  return {b.reduceLanes(Combiner::Sum, b.vectorOf(sums), from, layoutOf(op))};
}

static Values accumulate(LaneBuilder &b, AccumulateOp op,
                         AccumulateOp::Adaptor lane) {
  const Layout &terms = layoutOf(op.getLhs());
  // The register bits that the sums keep, in their order, and the others.
  Bits kept;
  Bits summed;
  for (Bit bit : terms.registers)
    (bit.axis == Axis::Column || bit == terms.registers.front() ? kept : summed)
        .push_back(bit);

  // CDNA's FMA takes an f16 as it is, unless it is a packed one.
  bool widensInFma = b.kernel.target.isa == Isa::AMDGPU &&
                     op.getLhs().getDefiningOp<arith::ExtFOp>();
  Value sums = lane.getSums();
  for (int64_t round : llvm::seq(int64_t{1} << summed.size())) {
    auto ofRound = [&](Value vector) {
      return b.gather(vector, b.getF32Type(), int64_t{1} << kept.size(),
                      [&](int64_t reg) {
                        return terms.registerOf(spread(kept, reg)) |
                               terms.registerOf(spread(summed, round));
                      });
    };
    Value lhs = ofRound(lane.getLhs());
    Value rhs = ofRound(lane.getRhs());
    if (!widensInFma) {
      sums = b.fma(lhs, rhs, sums);
      continue;
    }
    sums = b.vectorOf(llvm::map_to_vector(
        llvm::seq(int64_t{1} << kept.size()), [&](int64_t reg) {
          return b.fma(b.extract(lhs, reg), b.extract(rhs, reg),
                       b.extract(sums, reg));
        }));
  }
  return {sums};
}

static Values softmaxStep(LaneBuilder &b, SoftmaxStepOp op,
                          SoftmaxStepOp::Adaptor lane) {
  const Layout &logits = layoutOf(op.getLogits());
  const Layout &shift = layoutOf(op.getShift());
  Value top = b.reduceRegisters(Combiner::Max, lane.getLogits(), logits, shift);
  Value excess = b.reduceRegisters(Combiner::Max, b.sub(top, lane.getShift()),
                                   shift, shift.reducedTo(1, 1));
  Value overflows = lane::AnyOp::create(
      b, b.less(b.f32(op.getLargestLog2()), b.extract(excess, 0)));

  Values state{lane.getShift()};
  llvm::append_range(state, lane.getSums());
  auto ifOp = scf::IfOp::create(b, ValueRange(state).getTypes(), overflows,
                                /*withElseRegion=*/true);
  b.setInsertionPointToStart(ifOp.elseBlock());
  scf::YieldOp::create(b, state);

  b.setInsertionPointToStart(ifOp.thenBlock());
  top = b.reduceLanes(Combiner::Max, top, logits, shift);
  state.front() = b.max(lane.getShift(), b.sub(top, freshWeightLog2));
  Value factor = b.exp2(b.sub(lane.getShift(), state.front()));
  for (auto [sum, tile] : llvm::zip(llvm::drop_begin(state), op.getSums()))
    sum =
        b.mul(sum, b.broadcast(factor, shift, layoutOf(tile), b.getF32Type()));
  scf::YieldOp::create(b, state);

  b.setInsertionPointAfter(ifOp);
  Values results{
      b.exp2(b.sub(lane.getLogits(), b.broadcast(ifOp.getResult(0), shift,
                                                 logits, b.getF32Type())))};
  llvm::append_range(results, ifOp.getResults());
  return results;
}

void addProductPatterns(Distribution &distribution) {
  distribution.add(matmul, ldsMatmul, groupMatmul, scaledMatmul, scaledSums,
                   squaredNorm, accumulate, softmaxStep);
}

} // namespace mlir::kvq::tile
