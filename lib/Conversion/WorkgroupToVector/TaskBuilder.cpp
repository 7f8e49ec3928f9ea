#include "TaskBuilder.h"

#include "kvq/Conversion/CPUPasses.h"
#include "kvq/Dialect/Workgroup/Transforms/OpChecks.h"

namespace mlir::kvq::cpu {

static ShapedType storageOf(const Role &role) {
  return cast<ShapedType>(getStorageType(role.value.getType()));
}

int64_t OpLowering::firstWordOf(StringRef role) const {
  int64_t word = 1;
  for (const Role &each : roles) {
    if (each.name == role)
      break;
    word += 1 + 2 * storageOf(each).getRank();
  }
  return word;
}

void OpLowering::refuse(Operation *unknown, const Twine &expected) {
  if (!std::exchange(hasFailed, true))
    unknown->emitOpError() << "has no vector code here; expected " << expected;
}

Value View::at(VectorBuilder &b, ValueRange indices) const {
  Value bytes = b.index(0);
  for (auto [index, stride] : llvm::zip(indices, strides))
    bytes = b.add(bytes, b.mul(index, stride));
  return b.offset(pointer, bytes);
}

TaskBuilder::TaskBuilder(OpLowering &lowering, StringRef name)
    : VectorBuilder(lowering.op->getLoc(), lowering.unit), lowering(lowering) {
  function = LLVM::LLVMFuncOp::create(
      *this, (name + ".task").str(),
      LLVM::LLVMFunctionType::get(getType<LLVM::LLVMVoidType>(),
                                  {getPointerType(), getI64Type()}),
      LLVM::Linkage::Internal);
  function.setNoInline(true);
  lowering.symbols.insert(function);
  setInsertionPointToStart(function.addEntryBlock(*this));
  prologueEnd = index(0).getDefiningOp();
}

LLVM::LLVMFuncOp TaskBuilder::finish() {
  if (allocation)
    release(allocation);
  LLVM::ReturnOp::create(*this, ValueRange());
  return function;
}

const View &TaskBuilder::view(Value tensor) {
  const Role *role = std::ranges::find(lowering.roles, tensor, &Role::value);
  if (role == lowering.roles.end())
    role = std::ranges::find(lowering.roles, wg::roleOf(tensor), &Role::name);
  std::unique_ptr<View> &found = views[role->name];
  if (found)
    return *found;
  InsertionGuard guard(*this);
  setInsertionPoint(prologueEnd);
  int64_t word = lowering.firstWordOf(role->name);
  auto read = [&](Type type) {
    return load(type, offset(function.getArgument(0), wordBytes * word++));
  };
  ShapedType type = storageOf(*role);
  found = std::make_unique<View>(type.getElementType(), read(getPointerType()));
  for (int64_t extent : type.getShape()) {
    Value given = read(getI64Type());
    found->sizes.push_back(ShapedType::isDynamic(extent) ? given
                                                         : index(extent));
    found->strides.push_back(read(getI64Type()));
  }
  found->strides.back() = index(type.getElementTypeBitWidth() / 8);
  return *found;
}

Value TaskBuilder::callLibc(StringRef name, ValueRange arguments, Type result) {
  auto callee = lowering.symbols.lookup<LLVM::LLVMFuncOp>(name);
  if (!callee) {
    OpBuilder detached(getContext());
    callee = LLVM::LLVMFuncOp::create(
        detached, getLoc(), name,
        LLVM::LLVMFunctionType::get(result ? result
                                           : getType<LLVM::LLVMVoidType>(),
                                    llvm::to_vector(arguments.getTypes())));
    lowering.symbols.insert(callee);
  }
  return LLVM::CallOp::create(*this, callee, arguments).getResult();
}

std::pair<Value, Value> TaskBuilder::allocateBytes(Value bytes) {
  Value memory =
      callLibc("malloc", add(bytes, cacheLineBytes), getPointerType());
  Value address = LLVM::PtrToIntOp::create(*this, getI64Type(), memory);
  return {memory,
          offset(memory, bitAnd(sub(index(0), address), cacheLineBytes - 1))};
}

void TaskBuilder::release(Value memory) { callLibc("free", memory); }

Value TaskBuilder::allocate(int64_t floats) {
  InsertionGuard guard(*this);
  setInsertionPoint(prologueEnd);
  if (!workspace) {
    workspaceBytes = arith::ConstantOp::create(*this, getI64IntegerAttr(0));
    // Folding would copy the size before it is final.
    std::tie(allocation, workspace) =
        allocateBytes(LLVM::FreezeOp::create(*this, workspaceBytes));
  }
  int64_t used = countAllocatedBytes();
  workspaceBytes.setValueAttr(getI64IntegerAttr(
      llvm::alignTo(used + floats * sizeof(float), cacheLineBytes)));
  return offset(workspace, used);
}

int64_t TaskBuilder::countAllocatedBytes() {
  return workspace ? cast<IntegerAttr>(workspaceBytes.getValue()).getInt() : 0;
}

Value TaskBuilder::variable() {
  InsertionGuard guard(*this);
  setInsertionPoint(prologueEnd);
  // LLVM keeps only the variables of a function's first block in registers.
  setInsertionPointToStart(getInsertionBlock());
  Value address =
      LLVM::AllocaOp::create(*this, getPointerType(), getI64Type(), index(1));
  store(index(0), address);
  return address;
}

Value TaskBuilder::constantBuffer(ArrayRef<float> elements) {
  auto value = DenseElementsAttr::get(
      RankedTensorType::get(std::ssize(elements), getF32Type()), elements);
  for (auto global :
       lowering.symbols.getOp()->getRegion(0).getOps<LLVM::GlobalOp>())
    if (global.getValueAttr() == value)
      return LLVM::AddressOfOp::create(*this, global);
  OpBuilder detached(getContext());
  auto global = LLVM::GlobalOp::create(
      detached, getLoc(),
      LLVM::LLVMArrayType::get(getF32Type(), elements.size()),
      /*isConstant=*/true, LLVM::Linkage::Private, "kvq.matrix", value,
      cacheLineBytes);
  lowering.symbols.insert(global);
  return LLVM::AddressOfOp::create(*this, global);
}

/// The host sets it, or else leaves it null.
static LLVM::GlobalOp declareThreads(SymbolTable &symbols, Location loc) {
  if (auto global = symbols.lookup<LLVM::GlobalOp>(parallelForName))
    return global;
  ImplicitLocOpBuilder b(loc, loc.getContext());
  Type pointer = b.getType<LLVM::LLVMPointerType>();
  auto global =
      LLVM::GlobalOp::create(b, pointer, /*isConstant=*/false,
                             LLVM::Linkage::External, parallelForName, nullptr);
  b.createBlock(&global.getInitializerRegion());
  LLVM::ReturnOp::create(b, LLVM::ZeroOp::create(b, pointer).getResult());
  symbols.insert(global);
  return global;
}

void TaskBuilder::runTasks(LLVM::LLVMFuncOp task, Value count) {
  Type pointer = getPointerType();
  auto isSet = [&](Value address) -> Value {
    return LLVM::ICmpOp::create(*this, LLVM::ICmpPredicate::ne, address,
                                LLVM::ZeroOp::create(*this, pointer));
  };
  Value context = function.getArgument(0);
  Value parallelFor =
      load(pointer, LLVM::AddressOfOp::create(
                        *this, declareThreads(lowering.symbols, getLoc())));
  Value isShared = less(index(1), count);
  isShared = bitAnd(isShared, isSet(parallelFor));
  when(isShared, [&] {
    auto type =
        LLVM::LLVMFunctionType::get(pointer, {pointer, pointer, getI64Type()});
    Value failure =
        LLVM::CallOp::create(*this, type,
                             ValueRange{parallelFor,
                                        LLVM::AddressOfOp::create(*this, task),
                                        context, count})
            .getResult();
    // As a cf.assert does, which a bundle turns into the launch's error.
    when(isSet(failure), [&] {
      callLibc("puts", failure);
      callLibc("abort", {});
    });
  });
  forEach(0, select(isShared, index(0), count), 1, [&](Value i) {
    LLVM::CallOp::create(*this, task, ValueRange{context, i});
  });
}

} // namespace mlir::kvq::cpu
