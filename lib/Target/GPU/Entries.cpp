#include "Entries.h"

#include "Placement.h"
#include "kvq/Dialect/KVQ/IR/KVQ.h"
#include "kvq/Dialect/KVQ/Transforms/Signature.h"
#include "kvq/Dialect/Tile/IR/Tile.h"
#include "kvq/Support/Limits.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/CheckedArithmetic.h"

namespace mlir::kvq {

namespace bundle = ::kvq::bundle;

static DenseI32ArrayAttr blockSizeOf(Operation *kernel) {
  return kernel->getAttrOfType<DenseI32ArrayAttr>(
      gpu::GPUDialect::KnownBlockSizeAttrHelper::getNameStr());
}

namespace {
/// Adds one op to an entry. Its kernels name their tensors by role.
class OpDescriber {
public:
  OpDescriber(Operation *op, const Signature &signature, bundle::Entry &entry)
      : op(op), entry(entry) {
    for (auto [name, value] : listRoles(op))
      if (std::optional<unsigned> index = signature.tensorOf(value))
        tensors[name] = &entry.tensors[*index];
  }

  LogicalResult describe(const SymbolTable &kernels, const CodeObject &code);

private:
  LogicalResult checkRole(Operation *user, StringRef role,
                          unsigned dimension) const;
  LogicalResult checkCount(Operation *user, tile::CountAttr count) const;
  LogicalResult checkKernel(Operation *kernel) const;
  bundle::Formula toFormula(tile::CountAttr count) const;
  void reserveScratch(tile::CountAttr bytes);
  bundle::Argument describeArgument(tile::ArgumentAttr argument);
  bundle::Launch describeLaunch(Operation *kernel, const CodeObject &code);

  Operation *op;
  bundle::Entry &entry;
  llvm::StringMap<bundle::Tensor *> tensors;
};
} // namespace

LogicalResult OpDescriber::checkRole(Operation *user, StringRef role,
                                     unsigned dimension) const {
  const bundle::Tensor *tensor = tensors.lookup(role);
  if (!tensor) {
    auto roles = llvm::to_vector(tensors.keys());
    llvm::sort(roles);
    return emitError(user->getLoc())
           << "expected a tensor of " << op->getName() << ", one of "
           << llvm::join(roles, ", ") << ", but got '" << role << "'";
  }
  if (dimension >= tensor->shape.size())
    return emitError(user->getLoc())
           << "expected a dimension of '" << role << "' below "
           << tensor->shape.size() << ", but got " << dimension;
  return success();
}

LogicalResult OpDescriber::checkCount(Operation *user,
                                      tile::CountAttr count) const {
  if (count.getDivisor() < 1 || std::min({count.getBase(), count.getFactor(),
                                          count.getSecondFactor()}) < 0)
    return emitError(user->getLoc())
           << "expected a positive divisor and no negative term, but got "
           << count;
  StringAttr second = count.getSecondTensor();
  return success(succeeded(checkRole(user, count.getTensor(), 0)) &&
                 (!second || succeeded(checkRole(user, second, 0))));
}

/// A user may have edited the kernel.
LogicalResult OpDescriber::checkKernel(Operation *kernel) const {
  auto function = dyn_cast<LLVM::LLVMFuncOp>(kernel);
  auto grid = kernel->getAttrOfType<tile::CountAttr>(tile::gridAttrName);
  auto arguments = kernel->getAttrOfType<ArrayAttr>(tile::argumentsAttrName);
  DenseI32ArrayAttr size = blockSizeOf(kernel);
  if (!function || function.isExternal() ||
      !kernel->hasAttr(gpu::GPUDialect::getKernelFuncAttrName()) || !grid ||
      !arguments || !size || size.size() != 3 || size[0] < 1 || size[1] != 1 ||
      size[2] != 1)
    return emitError(kernel->getLoc())
           << "expected a kernel with a body, " << tile::gridAttrName << ", "
           << tile::argumentsAttrName
           << " and a known_block_size of one dimension";
  if (arguments.size() != function.getNumArguments())
    return emitError(kernel->getLoc())
           << "expected " << tile::argumentsAttrName << " to describe "
           << function.getNumArguments() << " arguments, but got "
           << arguments.size();
  for (auto [argument, type] :
       llvm::zip_equal(arguments.getAsRange<tile::ArgumentAttr>(),
                       function.getArgumentTypes())) {
    const bool isScratch = argument.getSource() == tile::Source::Scratch;
    const bool isPointer =
        isScratch || argument.getSource() == tile::Source::Pointer;
    if (isPointer ? !isa<LLVM::LLVMPointerType>(type) : !type.isInteger(32))
      return emitError(kernel->getLoc())
             << "expected " << argument << " to be "
             << (isPointer ? "a pointer" : "an i32") << ", but got " << type;
    if (!isScratch && failed(checkRole(kernel, argument.getTensor(),
                                       argument.getDimension())))
      return failure();
  }
  return checkCount(kernel, grid);
}

bundle::Formula OpDescriber::toFormula(tile::CountAttr count) const {
  bundle::Formula formula{.constant = count.getBase(),
                          .divisor = count.getDivisor()};
  auto addTerm = [&](int64_t factor, StringRef role) {
    const bundle::Extent &rows = tensors.at(role)->shape[0];
    if (const auto *fixed = std::get_if<int64_t>(&rows))
      formula.constant = llvm::checkedMulAdd(factor, *fixed, formula.constant)
                             .value_or(INT64_MAX);
    else if (factor != 0)
      formula.factors[std::get<std::string>(rows)] += factor;
  };
  addTerm(count.getFactor(), count.getTensor());
  if (StringAttr second = count.getSecondTensor())
    addTerm(count.getSecondFactor(), second);
  return formula;
}

/// The ops of an entry run one after another, so they share one scratch.
void OpDescriber::reserveScratch(tile::CountAttr bytes) {
  bundle::Formula needed = toFormula(bytes);
  bundle::Formula &total = entry.scratchBytes;
  total.constant = std::max(total.constant, needed.constant);
  for (const auto &[extent, factor] : needed.factors)
    total.factors[extent] = std::max(total.factors[extent], factor);
}

bundle::Argument OpDescriber::describeArgument(tile::ArgumentAttr argument) {
  using Kind = bundle::Argument::Kind;
  if (argument.getSource() == tile::Source::Scratch)
    return {Kind::Scratch};
  bundle::Tensor &tensor = *tensors.at(argument.getTensor());
  if (argument.getSource() == tile::Source::Extent)
    return {Kind::Extent, tensor.name, argument.getDimension()};
  if (argument.getSource() == tile::Source::Pointer) {
    tensor.alignment =
        std::max<int64_t>(tensor.alignment, argument.getAlignment());
    return {Kind::Pointer, tensor.name};
  }
  if (argument.getAlignment() != 0)
    tensor.innerAlignment = argument.getAlignment();
  return {Kind::ByteStride, tensor.name, argument.getDimension()};
}

bundle::Launch OpDescriber::describeLaunch(Operation *kernel,
                                           const CodeObject &code) {
  bundle::Formula one{.constant = 1};
  auto grid = kernel->getAttrOfType<tile::CountAttr>(tile::gridAttrName);
  bundle::Launch launch{
      .kernel = SymbolTable::getSymbolName(kernel).str(),
      .grid = {toFormula(grid), one, one},
      .workgroup = {blockSizeOf(kernel)[0], 1, 1},
      .overlaps = kernel->hasAttr(tile::overlapsAttrName),
  };
  if (auto bytes = kernel->getAttrOfType<IntegerAttr>(tile::dynamicLdsAttrName))
    launch.dynamicLdsBytes = bytes.getInt();
  if (auto report = code.resources.find(launch.kernel);
      report != code.resources.end())
    launch.resources = report->second;
  for (auto argument : kernel->getAttrOfType<ArrayAttr>(tile::argumentsAttrName)
                           .getAsRange<tile::ArgumentAttr>())
    launch.arguments.push_back(describeArgument(argument));
  return launch;
}

/// The runtime checks the grids that dynamic extents give.
static LogicalResult checkStaticGrid(Operation *op,
                                     const bundle::Launch &launch) {
  const int64_t most = limits::workItems / launch.workgroup[0];
  const int64_t least =
      llvm::divideCeilSigned(launch.grid[0].constant, launch.grid[0].divisor);
  if (least <= most)
    return success();
  return op->emitOpError() << "expected " << launch.kernel
                           << " to need at most " << most
                           << " workgroups, but it needs " << least;
}

LogicalResult OpDescriber::describe(const SymbolTable &kernels,
                                    const CodeObject &code) {
  for (StringRef name : op->getAttrOfType<ArrayAttr>(tile::kernelsAttrName)
                            .getAsValueRange<StringAttr>()) {
    Operation *kernel = kernels.lookup(name);
    if (failed(checkKernel(kernel)))
      return failure();
    entry.launches.push_back(describeLaunch(kernel, code));
    if (failed(checkStaticGrid(op, entry.launches.back())))
      return failure();
  }
  if (auto bytes = op->getAttrOfType<tile::CountAttr>(tile::scratchAttrName)) {
    if (failed(checkCount(op, bytes)))
      return failure();
    reserveScratch(bytes);
  }
  if (auto reasons = op->getAttrOfType<ArrayAttr>(tile::reasonAttrName))
    for (StringRef reason : reasons.getAsValueRange<StringAttr>())
      if (!llvm::is_contained(entry.remarks, reason))
        entry.remarks.push_back(reason.str());
  return success();
}

LogicalResult describeLaunches(ModuleOp program, Operation *kernels,
                               const CodeObject &code,
                               MutableArrayRef<bundle::Entry> entries) {
  const SymbolTable functionsByName(program);
  const SymbolTable kernelsByName(kernels);
  for (bundle::Entry &entry : entries) {
    auto function = functionsByName.lookup<func::FuncOp>(entry.name);
    const FailureOr<Signature> signature =
        analyzeSignature(function, OtherValues::Place);
    if (failed(signature))
      return failure();
    entry.tensors = signature->tensors;
    for (Operation &op : function.getOps())
      if (op.hasAttr(tile::kernelsAttrName) &&
          failed(OpDescriber(&op, *signature, entry)
                     .describe(kernelsByName, code)))
        return failure();
    if (failed(checkViews(function.getLoc(), entry)))
      return failure();
    placeTemporaries(entry);
  }
  return success();
}

} // namespace mlir::kvq
