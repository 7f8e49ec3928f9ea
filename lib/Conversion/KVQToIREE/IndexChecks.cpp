#include "IndexChecks.h"

#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::kvq::iree {

using Predicate = arith::CmpIPredicate;

static constexpr StringLiteral slotCheck = "kvq_check_slots";
static constexpr StringLiteral startCheck = "kvq_check_query_starts";

/// A check's result is the sum of the faults that it has found.
enum Fault : uint8_t {
  SlotOutsideCache = 1,
  SlotRepeated = 2,
  StartOutOfRange = 4
};

namespace {

/// Builds a function that takes bindings and then three i32 scalars. The
/// last binding receives the faults.
class CheckBuilder : public ImplicitLocOpBuilder {
public:
  CheckBuilder(ModuleOp program, StringRef name, unsigned bindings)
      : ImplicitLocOpBuilder(atBlockEnd(program.getLoc(), program.getBody())),
        bindings(bindings) {
    SmallVector<Type> types(bindings,
                            iree::getType(*this, "stream", "binding"));
    types.append(scalars, getI32Type());
    body = func::FuncOp::create(*this, name, getFunctionType(types, {}))
               .addEntryBlock();
    setInsertionPointToEnd(body);
  }

  Value index(int64_t value) {
    return arith::ConstantIndexOp::create(*this, value);
  }
  Value scalar(unsigned position) {
    return arith::IndexCastUIOp::create(*this, getIndexType(),
                                        body->getArgument(bindings + position));
  }
  Value buffer(unsigned position, unsigned bits, Value size) {
    return createSubspan(
        *this, body->getArgument(position), 0,
        MemRefType::get(ShapedType::kDynamic, getIntegerType(bits)), size);
  }
  /// Sign-extended, so that as unsigned a negative index is above any bound.
  Value load(Value buffer, Value position) {
    return arith::IndexCastOp::create(
        *this, getIndexType(), memref::LoadOp::create(*this, buffer, position));
  }
  void store(Value value, Value buffer, Value position) {
    memref::StoreOp::create(
        *this, arith::IndexCastOp::create(*this, getI32Type(), value), buffer,
        position);
  }
  Value is(Predicate predicate, Value lhs, Value rhs) {
    return arith::CmpIOp::create(*this, predicate, lhs, rhs);
  }

  void when(Value condition, function_ref<void()> fill) {
    auto branch = scf::IfOp::create(*this, condition);
    const InsertionGuard guard(*this);
    setInsertionPointToStart(branch.thenBlock());
    fill();
  }
  void repeat(Value count, function_ref<void(Value)> fill) {
    auto loop = scf::ForOp::create(*this, index(0), count, index(1));
    const InsertionGuard guard(*this);
    setInsertionPointToStart(loop.getBody());
    fill(loop.getInductionVar());
  }

  void clearFaults() {
    faults = buffer(bindings - 1, 32, index(1));
    store(index(0), faults, index(0));
  }
  void noteIf(Value condition, Fault fault) {
    when(condition, [&] {
      const Value first = index(0);
      const Value earlier = load(faults, first);
      store(arith::OrIOp::create(*this, earlier, index(fault)), faults, first);
    });
  }

private:
  static constexpr unsigned scalars = 3;

  unsigned bindings;
  Block *body;
  Value faults;
};

} // namespace

/// Takes slot_mapping, an i32 for each slot of the cache, and the faults; then
/// the tokens, the blocks and the block size.
static void addSlotCheck(ModuleOp program) {
  CheckBuilder b(program, slotCheck, /*bindings=*/3);
  b.clearFaults();
  const Value tokens = b.scalar(0);
  const Value blocks = b.scalar(1);
  const Value capacity = arith::MulIOp::create(b, blocks, b.scalar(2));
  const Value slots = b.buffer(0, 64, tokens);
  const Value lastToken = b.buffer(1, 32, capacity);
  b.repeat(tokens, [&](Value token) {
    const Value slot = b.load(slots, token);
    b.when(b.is(Predicate::ult, slot, capacity),
           [&] { b.store(token, lastToken, slot); });
  });
  b.repeat(tokens, [&](Value token) {
    const Value slot = b.load(slots, token);
    b.when(b.is(Predicate::ult, slot, capacity), [&] {
      b.noteIf(b.is(Predicate::ne, b.load(lastToken, slot), token),
               SlotRepeated);
    });
    b.noteIf(b.is(Predicate::sge, slot, capacity), SlotOutsideCache);
  });
  func::ReturnOp::create(b);
}

/// Takes query_start_loc and the faults; then the batch, the query's
/// rows and max_query_len.
static void addStartCheck(ModuleOp program) {
  CheckBuilder b(program, startCheck, /*bindings=*/2);
  b.clearFaults();
  const Value batch = b.scalar(0), rows = b.scalar(1), longest = b.scalar(2);
  const Value starts =
      b.buffer(0, 32, arith::AddIOp::create(b, batch, b.index(1)));
  b.repeat(batch, [&](Value sequence) {
    const Value first = b.load(starts, sequence);
    const Value end =
        b.load(starts, arith::AddIOp::create(b, sequence, b.index(1)));
    const Value count = arith::SubIOp::create(b, end, first);
    b.noteIf(b.is(Predicate::ugt, first, end), StartOutOfRange);
    b.noteIf(b.is(Predicate::ugt, end, rows), StartOutOfRange);
    b.noteIf(b.is(Predicate::ugt, count, longest), StartOutOfRange);
  });
  func::ReturnOp::create(b);
}

void addIndexChecks(ModuleOp program) {
  addSlotCheck(program);
  addStartCheck(program);
}

namespace {

/// Dispatches one check, and fails the call on its faults.
class CheckCaller {
public:
  CheckCaller(ImplicitLocOpBuilder &b, Operation *op) : b(b), op(op) {}

  Value index(int64_t value) {
    return arith::ConstantIndexOp::create(b, value);
  }
  Value leadingExtent(const Buffer &buffer) {
    return b.createOrFold<tensor::DimOp>(buffer.value, index(0));
  }
  Buffer allocateIntegers(Value count) {
    const auto type =
        RankedTensorType::get(ShapedType::kDynamic, b.getI32Type());
    return {allocate(b, type, count), {count}};
  }

  void run(DispatchBuilder &dispatch, StringAttr executable, StringRef check,
           ArrayRef<Value> scalars) {
    Buffer result = allocateIntegers(index(1));
    dispatch.addWritten(result);
    for (const Value scalar : scalars)
      dispatch.addScalar(
          arith::IndexCastUIOp::create(b, b.getI32Type(), scalar));
    dispatch.create(b, executable, check, SmallVector<Value>(3, index(1)));
    faults = tensor::ExtractOp::create(b, result.value, index(0));
  }

  void refuse(Fault fault, const Twine &expected) {
    const Value found = arith::AndIOp::create(
        b, faults, arith::ConstantIntOp::create(b, fault, 32));
    require(b, op,
            arith::CmpIOp::create(b, Predicate::eq, found,
                                  arith::ConstantIntOp::create(b, 0, 32)),
            expected);
  }

private:
  ImplicitLocOpBuilder &b;
  Operation *op;
  Value faults;
};

} // namespace

void checkIndices(ImplicitLocOpBuilder &b, Operation *op,
                  ArrayRef<Buffer> operands, StringAttr executable) {
  CheckCaller check(b, op);
  DispatchBuilder dispatch;
  if (isa<StoreOp, CacheWriteOp, CacheReadOp, LoadOp>(op)) {
    const size_t cache = findCacheOperand(op)->getOperandNumber();
    const Buffer &slots = operands[cache + 1];
    const Value blocks = check.leadingExtent(operands[cache]);
    const Value blockSize = check.index(
        cast<CacheType>(op->getOperand(cache).getType()).getBlockSize());
    Buffer lastToken =
        check.allocateIntegers(arith::MulIOp::create(b, blocks, blockSize));
    dispatch.addInput(slots);
    dispatch.addWritten(lastToken);
    check.run(dispatch, executable, slotCheck,
              {check.leadingExtent(slots), blocks, blockSize});
    check.refuse(
        SlotOutsideCache,
        "each of 'slot_mapping' to be negative or a slot of the cache");
    if (isa<StoreOp, CacheWriteOp>(op))
      check.refuse(SlotRepeated, "no slot twice in 'slot_mapping'");
    return;
  }

  auto attention = dyn_cast<PagedAttentionOp>(op);
  if (!attention || !attention.getQueryStartLoc())
    return;
  const size_t lengths =
      attention.getSeqLensMutable().begin()->getOperandNumber();
  const int64_t longest = attention.getMaxQueryLenAttr().getInt();
  dispatch.addInput(operands[lengths + 1]);
  check.run(dispatch, executable, startCheck,
            {check.leadingExtent(operands[lengths]),
             check.leadingExtent(operands.front()), check.index(longest)});
  check.refuse(StartOutOfRange,
               "'query_start_loc' to stay within the query's rows, and to rise "
               "by 0 to " +
                   Twine(longest) + " for each sequence");
}

} // namespace mlir::kvq::iree
