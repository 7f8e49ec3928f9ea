#include "RowTracer.h"

#include "Views.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {

/// Each element of a tensor is computed again for each place that reads it.
static constexpr size_t mostTracedElements = 256;

static RankedTensorType typeOf(Value tensor) {
  return cast<RankedTensorType>(tensor.getType());
}

RowTracer::RowTracer(TypedValue<RankedTensorType> rows, Value input)
    : body(std::make_unique<Block>()), rows(rows), input(input),
      b(rows.getLoc(), rows.getContext()) {
  body->addArgument(b.getF32Type(), b.getLoc());
  Indices at;
  while (body->getNumArguments() < MapRowsOp::FirstCapture)
    at.push_back(body->addArgument(b.getI32Type(), b.getLoc()));
  b.setInsertionPointToEnd(body.get());
  YieldOp::create(b, b.resize(elementOf(rows, at), b.getF32Type()));
}

RankedTensorType RowTracer::withoutUnitExtents(Value tensor) {
  auto shape = llvm::filter_to_vector(typeOf(tensor).getShape(),
                                      [](int64_t each) { return each != 1; });
  return typeOf(tensor).clone(shape.empty() ? ArrayRef<int64_t>(1)
                                            : ArrayRef(shape));
}

RankedTensorType RowTracer::typeAsCapture(Value tensor) const {
  return tensor == input ? typeOf(tensor).clone(rows.getType().getShape())
                         : withoutUnitExtents(tensor);
}

Value RowTracer::constant(TypedAttr value) {
  if (value.getType().isIndex())
    return index(cast<IntegerAttr>(value).getInt());
  Value &made = constants[value];
  if (!made)
    made = arith::ConstantOp::create(b, value);
  return made;
}

Value RowTracer::multiplyAdd(Value value, int64_t factor, Value addend) {
  return b.createOrFold<arith::AddIOp>(
      b.createOrFold<arith::MulIOp>(value, index(factor)), addend);
}

/// The indices of the dimensions whose extent is not 1.
static SmallVector<Value> dropUnitIndices(Value tensor, ValueRange at) {
  SmallVector<Value> kept;
  for (auto [extent, index] : llvm::zip_equal(typeOf(tensor).getShape(), at))
    if (extent != 1)
      kept.push_back(index);
  return kept;
}

bool RowTracer::isOwnElement(Value tensor, const Indices &at) {
  const ValueRange own = body->getArguments().slice(MapRowsOp::Token, 3);
  return gathers == 0 && matchDimensions(tensor.getType(), rows.getType()) &&
         isa<BFloat16Type, Float16Type, Float32Type>(
             getElementTypeOrSelf(tensor)) &&
         dropUnitIndices(tensor, at) == dropUnitIndices(rows, own);
}

Value RowTracer::capture(Value tensor, const Indices &at) {
  if (captures.insert(tensor))
    body->addArgument(typeAsCapture(tensor), tensor.getLoc());
  const size_t position = llvm::find(captures, tensor) - captures.begin();
  Indices kept = dropUnitIndices(tensor, at);
  if (tensor == input) {
    kept.assign(body->args_begin() + MapRowsOp::Token,
                body->args_begin() + MapRowsOp::FirstCapture);
    const auto matches = matchDimensions(tensor.getType(), rows.getType());
    for (auto [position, match] :
         llvm::zip(kept, matches.value_or(SmallVector<int64_t>())))
      position = match < 0 ? position : at[match];
  } else if (kept.empty()) {
    kept.push_back(index(0));
  }
  return LookupOp::create(b, getElementTypeOrSelf(tensor),
                          body->getArgument(MapRowsOp::FirstCapture + position),
                          kept);
}

Value RowTracer::elementOf(Value tensor, const Indices &at) {
  const bool isOwn = isOwnElement(tensor, at);
  if (isOwn)
    possibleInputs.push_back(tensor);
  SmallVector<const void *> key{tensor.getAsOpaquePointer()};
  for (const Value each : dropUnitIndices(tensor, at))
    key.push_back(each.getAsOpaquePointer());
  if (const auto found = known.find(key); found != known.end())
    return found->second;
  Value element;
  if (isOwn && tensor == input)
    element = b.resize(body->getArgument(MapRowsOp::Element),
                       getElementTypeOrSelf(tensor));
  else if (tensor != input && known.size() < mostTracedElements)
    element = compute(tensor, at);
  return known[key] = element ? element : capture(tensor, at);
}

Value RowTracer::compute(Value tensor, const Indices &at) {
  if (SplatElementsAttr splat; matchPattern(tensor, m_Constant(&splat)))
    return constant(splat.getSplatValue<TypedAttr>());
  Operation *op = tensor.getDefiningOp();
  if (!op)
    return {};
  return TypeSwitch<Operation *, Value>(op)
      .Case<linalg::LinalgOp, tensor::ConcatOp, tensor::ExtractSliceOp>(
          [&](auto typed) { return compute(typed, at); })
      .Case<tensor::CollapseShapeOp, tensor::ExpandShapeOp, tensor::ReshapeOp>(
          [&](Operation *) { return computeReshape(op, at); })
      .Default([&](Operation *) -> Value {
        const auto isTensor = llvm::IsaPred<RankedTensorType>;
        if (!isRegionArithmetic(op) || op->getNumOperands() == 0 ||
            !llvm::all_of(op->getOperandTypes(), isTensor))
          return {};
        auto element = [&](Value operand) { return elementOf(operand, at); };
        return applyScalar(*op, llvm::map_to_vector(op->getOperands(), element),
                           {});
      });
}

Value RowTracer::compute(tensor::ExtractSliceOp op, const Indices &at) {
  const Value source = op.getSource();
  const llvm::SmallBitVector dropped = op.getDroppedDims();
  auto isConstant = [](OpFoldResult each) {
    return getConstantIntValue(each).has_value();
  };
  if (!llvm::all_of(op.getMixedOffsets(), isConstant) ||
      ShapedType::isDynamicShape(op.getStaticStrides()))
    return {};
  mayDropTokens |= !View::of(source).slice(source, op, dropped);
  Indices inSource;
  const Value *next = at.begin();
  for (auto [d, given, stride] :
       llvm::enumerate(op.getMixedOffsets(), op.getStaticStrides())) {
    const Value offset = index(*getConstantIntValue(given));
    inSource.push_back(dropped.test(d) ? offset
                                       : multiplyAdd(*next++, stride, offset));
  }
  return elementOf(source, inSource);
}

Value RowTracer::compute(tensor::ConcatOp op, const Indices &at) {
  const uint64_t axis = op.getDim();
  if (llvm::any_of(op.getInputs(), [&](Value part) {
        return typeOf(part).getDimSize(axis) <= 0;
      }))
    return {};
  Value element;
  int64_t first = 0;
  for (const Value part : op.getInputs()) {
    const int64_t extent = typeOf(part).getDimSize(axis);
    // Every part is read, so each index wraps around within its own.
    Indices within = at;
    within[axis] =
        b.rem(b.add(at[axis], (extent - first % extent) % extent), extent);
    const Value own = elementOf(part, within);
    element = element ? b.select(b.less(at[axis], first), element, own) : own;
    first += extent;
  }
  return element;
}

Value RowTracer::computeReshape(Operation *op, const Indices &at) {
  const Value source = op->getOperand(0), result = op->getResult(0);
  Indices inSource;
  if (const auto matches =
          matchDimensions(result.getType(), source.getType())) {
    for (const int64_t match : *matches)
      inSource.push_back(match < 0 ? index(0) : at[match]);
    return elementOf(source, inSource);
  }
  auto expand = dyn_cast<tensor::ExpandShapeOp>(op);
  auto collapse = dyn_cast<tensor::CollapseShapeOp>(op);
  if (!expand && !collapse)
    return {};
  const ArrayRef<int64_t> shape = typeOf(expand ? result : source).getShape();
  const SmallVector<ReassociationIndices> groups =
      expand ? expand.getReassociationIndices()
             : collapse.getReassociationIndices();
  for (auto [d, group] : llvm::enumerate(groups)) {
    const ArrayRef<int64_t> extents = shape.slice(group.front(), group.size());
    // Only a group's first extent that is not 1 may be dynamic.
    const size_t outer = std::min<size_t>(
        llvm::find_if(extents, [](int64_t each) { return each != 1; }) -
            extents.begin(),
        group.size() - 1);
    if (llvm::any_of(extents.drop_front(outer + 1),
                     [](int64_t each) { return each <= 0; }))
      return {};
    if (expand) {
      Value flat = at[group[outer]];
      for (const int64_t inner : llvm::drop_begin(group, outer + 1))
        flat = shape[inner] == 1 ? flat
                                 : multiplyAdd(flat, shape[inner], at[inner]);
      inSource.push_back(flat);
      continue;
    }
    inSource.append(outer, index(0));
    for (const size_t i : llvm::seq(outer, group.size())) {
      const Value whole = b.createOrFold<arith::DivUIOp>(
          at[d], index(llvm::product_of(extents.drop_front(i + 1))));
      inSource.push_back(i == outer ? whole
                                    : b.createOrFold<arith::RemUIOp>(
                                          whole, index(extents[i])));
    }
  }
  return inSource.size() == typeOf(source).getShape().size()
             ? elementOf(source, inSource)
             : Value();
}

Value RowTracer::apply(AffineExpr expression, const Indices &loops) {
  if (auto loop = dyn_cast<AffineDimExpr>(expression))
    return loops[loop.getPosition()];
  return index(cast<AffineConstantExpr>(expression).getValue());
}

RowTracer::Indices RowTracer::apply(AffineMap map, const Indices &loops) {
  return llvm::map_to_vector(
      map.getResults(), [&](AffineExpr each) { return apply(each, loops); });
}

static bool isSquare(Operation &op) {
  APInt integer;
  APFloat real(0.0);
  return isa<math::FPowIOp, math::PowFOp>(op) &&
         ((matchPattern(op.getOperand(1), m_ConstantInt(&integer)) &&
           integer == 2) ||
          (matchPattern(op.getOperand(1), m_ConstantFloat(&real)) &&
           real.isExactlyValue(2)));
}

Value RowTracer::applyScalar(Operation &op, ValueRange operands,
                             const Indices &loops) {
  Type type = getElementTypeOrSelf(op.getResult(0));
  type = type.isIndex() ? b.getI32Type() : type;
  if (auto loop = dyn_cast<linalg::IndexOp>(op))
    return loops[loop.getDim()];
  if (auto fixed = dyn_cast<arith::ConstantOp>(op))
    return constant(fixed.getValue());
  if (isSquare(op))
    return b.mul(operands[0], operands[0]);
  if (isa<arith::IndexCastOp, arith::IndexCastUIOp>(op)) {
    const bool extendsSign = isa<arith::IndexCastOp>(op) &&
                             type.getIntOrFloatBitWidth() >
                                 operands[0].getType().getIntOrFloatBitWidth();
    return extendsSign ? arith::ExtSIOp::create(b, type, operands[0])
                       : b.resize(operands[0], type);
  }
  // A region has these functions only for f32.
  if (isa<math::MathDialect>(op.getDialect()) && isa<FloatType>(type)) {
    const auto wide = llvm::map_to_vector(
        operands, [&](Value each) { return b.resize(each, b.getF32Type()); });
    if (isa<math::RsqrtOp>(op))
      return b.resize(b.div(b.f32(1), math::SqrtOp::create(b, wide[0])), type);
    const OperationState state(op.getLoc(), op.getName(), wide, b.getF32Type());
    return b.resize(b.OpBuilder::create(state)->getResult(0), type);
  }
  // PyTorch's constants are f64, and folding would refuse to round them.
  if (APFloat value(0.0); isa<arith::TruncFOp>(op) &&
                          matchPattern(operands[0], m_ConstantFloat(&value)))
    return constant(b.getFloatAttr(type, value.convertToDouble()));
  Operation *copy = b.OpBuilder::create(
      OperationState(op.getLoc(), op.getName(), operands, type, op.getAttrs()));
  SmallVector<Value> folded;
  return succeeded(b.tryFold(copy, folded)) && !folded.empty()
             ? folded.front()
             : copy->getResult(0);
}

static bool canCopyBody(linalg::LinalgOp op) {
  auto isAtHand = [&](Value value) {
    return value.getParentBlock() == op.getBlock() ||
           isa<RankedTensorType>(value.getType()) ||
           value.getDefiningOp<arith::ConstantOp>();
  };
  auto isPlain = [](AffineMap map) {
    return llvm::all_of(map.getResults(),
                        llvm::IsaPred<AffineDimExpr, AffineConstantExpr>);
  };
  return op->getNumResults() == 1 && op.hasPureTensorSemantics() &&
         llvm::all_of(op.getIndexingMapsArray(), isPlain) &&
         llvm::all_of(op->getOperands(), isAtHand) &&
         llvm::all_of(
             op.getBlock()->without_terminator(),
             [&](Operation &it) {
               return llvm::all_of(it.getOperands(), isAtHand) &&
                      (isRegionArithmetic(&it) || isSquare(it) ||
                       isa<arith::IndexCastOp, arith::IndexCastUIOp,
                           linalg::IndexOp, math::RsqrtOp, tensor::ExtractOp>(
                           it));
             }) &&
         isAtHand(op.getBlock()->getTerminator()->getOperand(0));
}

/// What the body of `op` adds to its f32 accumulator, or null.
static Value findSummand(linalg::LinalgOp op) {
  const BlockArgument sum = op.getRegionOutputArgs().front();
  auto add = op.getBlock()->back().getOperand(0).getDefiningOp<arith::AddFOp>();
  if (!add || !sum.getType().isF32() || !sum.hasOneUse() || !add->hasOneUse() ||
      *sum.user_begin() != add)
    return {};
  return add.getLhs() == sum ? add.getRhs() : add.getLhs();
}

static bool dependsOn(Value value, Value source) {
  Operation *op = value.getDefiningOp();
  return value == source || (op && !isa<RowSumOp>(op) &&
                             llvm::any_of(op->getOperands(), [&](Value each) {
                               return dependsOn(each, source);
                             }));
}

Value RowTracer::compute(linalg::LinalgOp op, const Indices &at) {
  if (!canCopyBody(op) || op.getNumReductionLoops() > 1)
    return {};
  OpOperand *destination = op.getDpsInitOperand(0);
  const SmallVector<int64_t> ranges = op.getStaticLoopRanges();
  const Value channel = body->getArgument(MapRowsOp::Channel);
  Indices loops(op.getNumLoops());
  for (auto [each, position] :
       llvm::zip_equal(op.getMatchingIndexingMap(destination).getResults(), at))
    if (auto loop = dyn_cast<AffineDimExpr>(each))
      loops[loop.getPosition()] = position;
  // A projection that is as wide as a row is still no sum over that row.
  const bool isSum = op.getNumReductionLoops() == 1;
  if (isSum && (!findSummand(op) || op.getNumDpsInputs() != 1 ||
                llvm::any_of(dropUnitIndices(op->getResult(0), at),
                             [&](Value it) { return dependsOn(it, channel); })))
    return {};
  for (auto [loop, range, kind] :
       llvm::zip_equal(loops, ranges, op.getIteratorTypesArray())) {
    const bool isSummed = kind == utils::IteratorType::reduction;
    if (isSummed ? range != rows.getType().getDimSize(2) : !loop && range != 1)
      return {};
    loop = isSummed ? channel : range == 1 ? index(0) : loop;
  }

  IRMapping values;
  auto valueOf = [&](Value value) {
    auto fixed = value.getDefiningOp<arith::ConstantOp>();
    return fixed ? constant(fixed.getValue()) : values.lookup(value);
  };
  for (OpOperand *operand : op.getOpOperandsMatchingBBargs())
    if (op.payloadUsesValueFromOperand(operand))
      values.map(
          op.getMatchingBlockArgument(operand),
          isa<RankedTensorType>(operand->get().getType())
              ? elementOf(operand->get(),
                          apply(op.getMatchingIndexingMap(operand), loops))
              : valueOf(operand->get()));
  const Value result = op.getBlock()->back().getOperand(0);
  for (Operation &inner : op.getBlock()->without_terminator()) {
    Value made;
    if (auto gather = dyn_cast<tensor::ExtractOp>(inner)) {
      ++gathers;
      made = elementOf(gather.getTensor(),
                       llvm::map_to_vector(gather.getIndices(), valueOf));
      --gathers;
    } else if (isSum && inner.getResult(0) == result) {
      made = b.add(valueOf(op.getRegionOutputArgs().front()),
                   RowSumOp::create(b, valueOf(findSummand(op))));
    } else {
      made = applyScalar(
          inner, llvm::map_to_vector(inner.getOperands(), valueOf), loops);
    }
    values.map(inner.getResult(0), made);
  }
  return valueOf(result);
}

} // namespace mlir::kvq
