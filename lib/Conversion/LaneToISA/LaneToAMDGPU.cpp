// --convert-kvq-to-amdgpu

#include "LaneLowering.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/Dialect/AMDGPU/IR/AMDGPUDialect.h"
#include "mlir/Dialect/LLVMIR/ROCDLDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_CONVERTKVQTOAMDGPUPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace lane;

namespace {
class AMDGPULowering : public LaneLowering {
public:
  using LaneLowering::LaneLowering;

private:
  Value lower(Operation *op) override {
    return llvm::TypeSwitch<Operation *, Value>(op)
        .Case<MmaOp, AnyOp, UniformOp, ExchangeOp, FetchOp, SyncOp,
              PermuteBytesOp, ByteDotOp, HalfDotOp, FromFp4Op, ToFp8Op,
              FromFp8Op, Fp8ToHalfOp, LoadTransposedOp, CopyOp, AwaitCopiesOp>(
            [&](auto known) { return build(known); });
  }

  Value build(Approximation function, Value operand) override {
    Type type = operand.getType();
    switch (function) {
    case Approximation::Exp2:
      return ROCDL::ROCDLExp2::create(*this, type, operand);
    case Approximation::Log2:
      return ROCDL::ROCDLLog::create(*this, type, operand);
    case Approximation::Rsqrt:
      return call("llvm.amdgcn.rsq", type, operand);
    case Approximation::Reciprocal:
      return ROCDL::ROCDLRcp::create(*this, type, operand);
    }
    llvm_unreachable("there are four approximations");
  }

  Value build(MmaOp op) {
    const MatrixInstruction &shape =
        *findMatrixInstruction(op.getInstruction());
    if (!shape.scaled) {
      Type half = op.getBfloat() ? getBF16Type() : getF16Type();
      Value lhs = viewAs(op.getLhs(), half);
      Value rhs = viewAs(op.getRhs(), half);
      return amdgpu::MFMAOp::create(*this, op.getType(), shape.m(), shape.n(),
                                    shape.k(), /*blocks=*/1, lhs, rhs,
                                    op.getAddend());
    }
    Value lhs = viewAs(op.getLhs(), getType<Float4E2M1FNType>());
    Value rhs = viewAs(op.getRhs(), getType<Float8E4M3FNType>());
    Value lhsScale = viewAs(op.getScales()[0], getType<Float8E8M0FNUType>());
    Value rhsScale = viewAs(op.getScales()[1], getType<Float8E8M0FNUType>());
    return amdgpu::ScaledMFMAOp::create(
        *this, op.getType(), shape.m(), shape.n(), shape.k(), lhs, rhs,
        op.getAddend(), lhsScale, rhsScale, 0, 0);
  }

  Value build(AnyOp op) {
    Value votes = ROCDL::BallotOp::create(*this, getIntegerType(target->lanes),
                                          op.getCondition());
    return less(materialize(votes.getType(), 0), votes);
  }

  Value build(UniformOp op) {
    return ROCDL::ReadfirstlaneOp::create(*this, op.getType(), op.getSource());
  }

  /// A reduction waits for each of its few words, so these avoid the LDS pipe.
  /// Many words hide its latency, and feed packed arithmetic, which would need
  /// an extra instruction for each DPP move.
  static bool travelsInBulk(Value word) {
    constexpr int64_t fewWords = 2;
    auto extract = word.getDefiningOp<vector::ExtractOp>();
    return extract && extract.getSourceVectorType().getNumElements() > fewWords;
  }

  Value build(ExchangeOp op) {
    constexpr unsigned dppLanes = 16;
    constexpr unsigned swizzleLanes = 32;
    Value word = op.getSource();
    unsigned mask = op.getMask();
    if (!travelsInBulk(word)) {
      if (mask < dppLanes)
        return exchangeInRow(word, static_cast<int32_t>(mask));
      if (target->swapsRows && llvm::has_single_bit(mask))
        return amdgpu::PermlaneSwapOp::create(*this, word, mask);
    }
    if (mask < swizzleLanes)
      return amdgpu::SwizzleBitModeOp::create(*this, op.getType(), word,
                                              swizzleLanes - 1, 0, mask);
    Value thread = ROCDL::ThreadIdXOp::create(*this, getI32Type());
    return fetch(word, arith::XOrIOp::create(*this, thread, i32(mask)));
  }

  /// DPP sees a row of 16 lanes as four banks of four.
  Value exchangeInRow(Value word, int32_t mask) {
    constexpr unsigned all = 0xf;
    using amdgpu::DPPPerm;
    auto move = [&](Value old, DPPPerm kind, Attribute how, unsigned banks) {
      return amdgpu::DPPOp::create(*this, old, word, kind, how, all, banks,
                                   /*bound_ctrl=*/true);
    };
    if (mask & 8)
      word = move(word, DPPPerm::row_ror, getI32IntegerAttr(8), all);
    if (mask & 4) {
      constexpr unsigned lowBanks = 0b0101;
      Attribute how = getI32IntegerAttr(4);
      Value unset = LLVM::UndefOp::create(*this, word.getType());
      Value low = move(unset, DPPPerm::row_shl, how, lowBanks);
      word = move(low, DPPPerm::row_shr, how, all ^ lowBanks);
    }
    if (int32_t lane = mask & 3)
      word = move(word, DPPPerm::quad_perm,
                  getI32ArrayAttr({lane, lane ^ 1, lane ^ 2, lane ^ 3}), all);
    return word;
  }

  Value build(FetchOp op) { return fetch(op.getSource(), op.getLane()); }

  Value fetch(Value source, Value lane) {
    return ROCDL::DsBpermuteOp::create(*this, getI32Type(), shiftLeft(lane, 2),
                                       source);
  }

  Value build(LoadTransposedOp op) {
    if (op.getNibbles())
      return ROCDL::ds_read_tr4_b64::create(*this, op.getType(),
                                            toPointer(op.getAddress()));
    return viewAs(
        ROCDL::ds_read_tr16_b64::create(*this, VectorType::get(4, getI16Type()),
                                        toPointer(op.getAddress())),
        getI32Type());
  }

  /// The instruction gives no zeros, and is known to take only aligned bytes.
  /// Other lanes go through their registers.
  Value build(CopyOp op) {
    constexpr int64_t bytes = tile::widestAccess;
    Value lane =
        rem(ROCDL::ThreadIdXOp::create(*this, getI32Type()), target->lanes);
    Value first = ROCDL::ReadfirstlaneOp::create(
        *this, getI32Type(), sub(op.getDestination(), mul(lane, bytes)));
    Value source = toPointer(op.getSource());
    Value isDirect =
        bitAnd(op.getWanted(),
               equal(rem(resize(op.getSource(), getI32Type()), bytes), 0));
    when(isDirect, [&] {
      ROCDL::GlobalLoadLDSOp::create(*this, source, toPointer(first), bytes,
                                     /*offset=*/0, /*aux=*/0, ArrayAttr(),
                                     ArrayAttr(), ArrayAttr());
    });
    when(isNot(isDirect), [&] {
      auto words = VectorType::get(bytes / 4, getI32Type());
      Value run = LLVM::LoadOp::create(*this, words, source, /*alignment=*/1);
      LLVM::StoreOp::create(*this,
                            arith::SelectOp::create(*this, op.getWanted(), run,
                                                    materialize(words, 0)),
                            toPointer(op.getDestination()), bytes);
    });
    return {};
  }

  Value build(AwaitCopiesOp) {
    amdgpu::MemoryCounterWaitOp::create(*this, /*load=*/getI32IntegerAttr(0),
                                        nullptr, nullptr, nullptr, nullptr);
    return {};
  }

  /// A wave's LDS accesses run in order, so only the compiler needs telling.
  Value build(SyncOp) {
    LLVM::FenceOp::create(*this, LLVM::AtomicOrdering::acq_rel, "wavefront");
    return call("llvm.amdgcn.wave.barrier", {}, {});
  }

  Value build(PermuteBytesOp op) {
    return call("llvm.amdgcn.perm", op.getType(),
                {op.getHigh(), op.getLow(), op.getSelector()});
  }

  Value noClamp() { return materialize(getI1Type(), 0); }

  Value build(ByteDotOp op) {
    return call("llvm.amdgcn.udot4", op.getType(),
                {op.getLhs(), op.getRhs(), op.getAddend(), noClamp()});
  }

  Value build(HalfDotOp op) {
    return call("llvm.amdgcn.fdot2", op.getType(),
                {viewAs(op.getLhs(), getF16Type()),
                 viewAs(op.getRhs(), getF16Type()), op.getAddend(), noClamp()});
  }

  Value build(FromFp4Op op) {
    Value pair = amdgpu::ScaledExtPackedOp::create(
        *this, VectorType::get(2, getF16Type()),
        viewAs(op.getSource(), getType<Float4E2M1FNType>()), op.getScale(),
        op.getByte());
    return element(viewAs(pair, getI32Type()), 0);
  }

  Value build(ToFp8Op op) {
    Value word = LLVM::UndefOp::create(*this, getI32Type());
    for (int64_t half : {0, 1}) {
      Value low = element(op.getSource(), 2 * half);
      Value high = element(op.getSource(), 2 * half + 1);
      word = ROCDL::CvtPkFp8F32Op::create(*this, getI32Type(), low, high, word,
                                          half != 0);
    }
    return word;
  }

  Value build(FromFp8Op op) {
    return ROCDL::CvtPkF32Fp8Op::create(*this, op.getType(), op.getSource(),
                                        op.getHalf() != 0);
  }

  Value build(Fp8ToHalfOp op) {
    auto halves = VectorType::get(2, getF16Type());
    Value pair;
    // The conversions straight to f16 came with FP4's.
    if (target->convertsFp4) {
      pair = amdgpu::ScaledExtPackedOp::create(
          *this, halves, viewAs(op.getSource(), getType<Float8E4M3FNType>()),
          f32(1), op.getHalf());
    } else {
      Value floats =
          ROCDL::CvtPkF32Fp8Op::create(*this, VectorType::get(2, getF32Type()),
                                       op.getSource(), op.getHalf() != 0);
      pair = ROCDL::CvtPkRtz::create(*this, halves, element(floats, 0),
                                     element(floats, 1));
    }
    return element(viewAs(pair, getI32Type()), 0);
  }
};

void limitRegisters(gpu::GPUFuncOp kernel) {
  auto workgroups =
      cast_if_present<IntegerAttr>(kernel->removeAttr(tile::residentAttrName));
  const Target *target = workgroups ? tile::targetOf(kernel) : nullptr;
  if (auto size = kernel.getKnownBlockSize(); size && target)
    kernel->setAttr("rocdl.waves_per_eu",
                    Builder(kernel).getI32IntegerAttr(llvm::divideCeil(
                        workgroups.getInt() * size->front(),
                        target->lanes * target->simdsPerUnit)));
}

/// LLVM would await all copies before each read of LDS. The kernel awaits them
/// itself, and reads another stage meanwhile.
void separateCopies(gpu::GPUFuncOp kernel) {
  MLIRContext *context = kernel.getContext();
  ArrayAttr scopes;
  kernel.walk([&](ROCDL::GlobalLoadLDSOp copy) {
    if (!scopes) {
      auto name = StringAttr::get(context, "kvq.copies");
      scopes = ArrayAttr::get(
          context, LLVM::AliasScopeAttr::get(
                       context, name,
                       LLVM::AliasScopeDomainAttr::get(context, name, nullptr),
                       nullptr));
    }
    copy.setAliasScopesAttr(scopes);
  });
  kernel.walk([&](LLVM::AliasAnalysisOpInterface access) {
    if (scopes && !isa<ROCDL::GlobalLoadLDSOp, LLVM::CallOp>(access))
      access.setNoAliasScopes(scopes);
  });
}

/// Upstream would ask for a rounding mode, which LLVM cannot set here.
void cutPairsToHalves(arith::TruncFOp op) {
  auto type = dyn_cast<VectorType>(op.getType());
  if (op.getRoundingmode() != arith::RoundingMode::toward_zero || !type ||
      type.getRank() != 1 || type.getNumElements() % 2 != 0 ||
      !type.getElementType().isF16() ||
      !getElementTypeOrSelf(op.getIn()).isF32())
    return;
  ImplicitLocOpBuilder b(op.getLoc(), op);
  SmallVector<Value> halves;
  for (int64_t first = 0; first < type.getNumElements(); first += 2) {
    Value pair = ROCDL::CvtPkRtz::create(
        b, VectorType::get(2, b.getF16Type()),
        vector::ExtractOp::create(b, op.getIn(), first),
        vector::ExtractOp::create(b, op.getIn(), first + 1));
    for (int64_t half : {0, 1})
      halves.push_back(vector::ExtractOp::create(b, pair, half));
  }
  op.replaceAllUsesWith(
      vector::FromElementsOp::create(b, type, halves).getResult());
  op.erase();
}

Value hideInScalarRegister(ImplicitLocOpBuilder b, int64_t number) {
  Value constant = arith::ConstantIntOp::create(b, number, /*width=*/64);
  return LLVM::InlineAsmOp::create(b, constant.getType(), constant, "", "=s,0",
                                   /*has_side_effects=*/false,
                                   /*is_align_stack=*/false,
                                   LLVM::TailCallKind::None, nullptr, nullptr)
      .getRes();
}

/// LLVM would add an offset that a load cannot hold again for each load. One
/// that it cannot see, it adds before the loop.
void hideFarOffsets(scf::ForOp steps) {
  constexpr int64_t farthestInLoad = 4095;
  DenseMap<int64_t, Value> hidden;
  for (LLVM::GEPOp address : steps.getOps<LLVM::GEPOp>()) {
    if (address.getDynamicIndices().size() != 1)
      continue;
    OpOperand &index = address.getDynamicIndicesMutable()[0];
    auto sum = index.get().getDefiningOp<arith::AddIOp>();
    int64_t offset = sum ? getConstantIntValue(sum.getRhs()).value_or(0) : 0;
    if (offset <= farthestInLoad || !sum.getType().isInteger(64))
      continue;
    Value &far = hidden[offset];
    far = far ? far : hideInScalarRegister({sum.getLoc(), steps}, offset);
    index.set(sum.getLhs());
    address.getBaseMutable().assign(
        OpBuilder(address).clone(*address)->getResult(0));
    index.set(far);
  }
}

struct ConvertKVQToAMDGPUPass
    : impl::ConvertKVQToAMDGPUPassBase<ConvertKVQToAMDGPUPass> {
  void runOnOperation() override {
    getOperation().walk(limitRegisters);
    getOperation().walk(cutPairsToHalves);
    getOperation().walk(hideFarOffsets);
    if (failed(AMDGPULowering(getOperation()).run(Isa::AMDGPU)))
      signalPassFailure();
    getOperation().walk(separateCopies);
  }
};
} // namespace

} // namespace mlir::kvq
