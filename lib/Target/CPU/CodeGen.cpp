#include "CodeGen.h"

#include "Failures.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/AsmParser/Parser.h"
#include "llvm/Config/Targets.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/SubtargetFeature.h"

#include <mutex>

namespace mlir::kvq {

/// Without conversion instructions, LLVM calls these. They normally come from
/// a compiler's runtime library, which the host may lack. Rounding is to
/// nearest even.
static constexpr StringLiteral floatConversions = R"(
define hidden float @__extendhfsf2(half %x) nounwind {
  %half = bitcast half %x to i16
  %bits = zext i16 %half to i32
  %magnitude = and i32 %bits, u0x7FFF
  %moved = shl i32 %magnitude, 13
  %normal = add i32 %moved, u0x38000000   ; exponent bias 15 to 127
  %special = or i32 %moved, u0x7F800000
  %units = uitofp i32 %magnitude to float
  %tiny = fmul float %units, 0x3E70000000000000   ; 2^-24
  %subnormal = bitcast float %tiny to i32
  %is.subnormal = icmp ult i32 %magnitude, u0x400
  %is.special = icmp uge i32 %magnitude, u0x7C00
  %finite = select i1 %is.subnormal, i32 %subnormal, i32 %normal
  %unsigned = select i1 %is.special, i32 %special, i32 %finite
  %sign = and i32 %bits, u0x8000
  %sign.moved = shl i32 %sign, 16
  %signed = or i32 %unsigned, %sign.moved
  %result = bitcast i32 %signed to float
  ret float %result
}

define hidden half @__truncsfhf2(float %x) nounwind {
  %bits = bitcast float %x to i32
  %magnitude = and i32 %bits, u0x7FFFFFFF
  %kept = lshr i32 %magnitude, 13
  %odd = and i32 %kept, 1
  %rebiased = sub i32 %magnitude, u0x37FFF001   ; bias 127 to 15, plus u0xFFF
  %rounded = add i32 %rebiased, %odd
  %unbounded = lshr i32 %rounded, 13
  %overflows = icmp ugt i32 %unbounded, u0x7C00
  %normal = select i1 %overflows, i32 u0x7C00, i32 %unbounded
  %absolute = bitcast i32 %magnitude to float
  %aligned = fadd float %absolute, 0.5   ; whose last place is 2^-24
  %aligned.bits = bitcast float %aligned to i32
  %subnormal = sub i32 %aligned.bits, u0x3F000000
  %is.subnormal = icmp ult i32 %magnitude, u0x38800000
  %is.nan = fcmp uno float %x, %x
  %number = select i1 %is.subnormal, i32 %subnormal, i32 %normal
  %unsigned = select i1 %is.nan, i32 u0x7E00, i32 %number
  %upper = lshr i32 %bits, 16
  %sign = and i32 %upper, u0x8000
  %signed = or i32 %unsigned, %sign
  %half = trunc i32 %signed to i16
  %result = bitcast i16 %half to half
  ret half %result
}

define hidden bfloat @__truncsfbf2(float %x) nounwind {
  %bits = bitcast float %x to i32
  %kept = lshr i32 %bits, 16
  %odd = and i32 %kept, 1
  %biased = add i32 %bits, u0x7FFF
  %rounded = add i32 %biased, %odd
  %number = lshr i32 %rounded, 16
  %is.nan = fcmp uno float %x, %x
  %upper = select i1 %is.nan, i32 u0x7FC0, i32 %number
  %half = trunc i32 %upper to i16
  %result = bitcast i16 %half to bfloat
  ret bfloat %result
}

; Rounds to odd, after which a second rounding is as good as a single one.
define internal float @round_to_odd(double %x) nounwind {
  %nearest = fptrunc double %x to float
  %back = fpext float %nearest to double
  %inexact = fcmp one double %back, %x
  %x.bits = bitcast double %x to i64
  %back.bits = bitcast double %back to i64
  %grew = icmp ugt i64 %back.bits, %x.bits
  %bits = bitcast float %nearest to i32
  %step = zext i1 %grew to i32
  %truncated = sub i32 %bits, %step
  %odd = or i32 %truncated, 1
  %chosen = select i1 %inexact, i32 %odd, i32 %bits
  %result = bitcast i32 %chosen to float
  ret float %result
}

define hidden half @__truncdfhf2(double %x) nounwind {
  %single = call float @round_to_odd(double %x)
  %result = call half @__truncsfhf2(float %single)
  ret half %result
}

define hidden bfloat @__truncdfbf2(double %x) nounwind {
  %single = call float @round_to_odd(double %x)
  %result = call bfloat @__truncsfbf2(float %single)
  ret bfloat %result
}
)";

/// The conversions leave in place an op that they have no pattern for.
static LogicalResult checkLowered(ModuleOp module) {
  Operation *left = nullptr;
  module.getBody()->walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (isa_and_present<LLVM::LLVMDialect>(op->getDialect()))
      return WalkResult::advance();
    left = op;
    // A cast mostly stands beside the op that is to blame.
    return isa<UnrealizedConversionCastOp>(op) ? WalkResult::advance()
                                               : WalkResult::interrupt();
  });
  if (!left)
    return success();
  return left->emitOpError() << "cannot run on the cpu, which has no lowering "
                                "for this op with these types";
}

static void initializeTargets() {
  static std::once_flag once;
  std::call_once(once, [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
#if LLVM_HAS_AARCH64_TARGET
    LLVMInitializeAArch64TargetInfo();
    LLVMInitializeAArch64Target();
    LLVMInitializeAArch64TargetMC();
    LLVMInitializeAArch64AsmPrinter();
#endif
#if LLVM_HAS_X86_TARGET
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
#endif
  });
}

static std::string listFeatures(const VectorUnit &unit) {
  llvm::SubtargetFeatures features;
  for (const StringRef extension : unit.extensions)
    features.AddFeature(extension);
  // Every processor with AVX2 has these, but LLVM's generic one assumes not.
  if (llvm::is_contained(unit.extensions, "avx2"))
    for (const StringRef tuning :
         {"fast-variable-crosslane-shuffle", "fast-variable-perlane-shuffle"})
      features.AddFeature(tuning);
  return features.getString();
}

LogicalResult emitHostCode(ModuleOp module, const VectorUnit &unit,
                           CodeKind kind, raw_ostream &os) {
  if (failed(checkLowered(module)))
    return failure();
  initializeTargets();
  // Added last, so that the optimizer cannot turn them into calls to
  // themselves.
  auto addConversions = [&](llvm::Module &optimized) -> LogicalResult {
    llvm::SMDiagnostic error;
    if (llvm::parseAssemblyInto({floatConversions, "float conversions"},
                                &optimized, nullptr, error))
      return emitError(module.getLoc())
             << "cannot add the float conversions: " << error.getMessage();
    return success();
  };
  return emitCode(module,
                  {.triple = (unit.architecture + "-unknown-linux-gnu").str(),
                   .processor = "generic",
                   .features = listFeatures(unit),
                   .prepare = returnFailures,
                   .complete = addConversions},
                  kind, os);
}

} // namespace mlir::kvq
