// --convert-kvq-to-nvvm

#include "LaneLowering.h"
#include "Wgmma.h"
#include "kvq/Conversion/GPUPasses.h"
#include "kvq/Dialect/Tile/IR/Tile.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "llvm/ADT/TypeSwitch.h"

namespace mlir::kvq {
#define GEN_PASS_DEF_CONVERTKVQTONVVMPASS
#include "kvq/Conversion/GPUPasses.h.inc"

using namespace lane;

namespace {
class NVVMLowering : public LaneLowering {
public:
  using LaneLowering::LaneLowering;

private:
  Value lower(Operation *op) override {
    return llvm::TypeSwitch<Operation *, Value>(op)
        .Case<MmaOp, AnyOp, UniformOp, TotalOp, ExchangeOp, FetchOp,
              TransposeOp, SyncOp, WarmOp, PermuteBytesOp, ByteDotOp,
              Fp8ToHalfOp, CopyOp, AwaitCopiesOp, PublishOp, BulkCopyOp,
              InitBarrierOp, ArriveOp, AwaitPhaseOp, VoteOp, GroupBarrierOp,
              SetRegistersOp, AwaitLaunchOp, LoadTransposedOp>(
            [&](auto known) { return build(known); })
        .Case([&](LdsMmaOp product) { return buildWgmma(*this, product); });
  }

  Value build(Approximation function, Value operand) override {
    Type type = operand.getType();
    switch (function) {
    case Approximation::Exp2:
      return call("llvm.nvvm.ex2.approx.ftz", type, operand);
    case Approximation::Log2:
      return call("llvm.nvvm.lg2.approx.ftz.f", type, operand);
    case Approximation::Rsqrt:
      return call("llvm.nvvm.rsqrt.approx.ftz.f", type, operand);
    case Approximation::Reciprocal:
      return NVVM::RcpApproxFtzF32Op::create(*this, type, operand);
    }
    llvm_unreachable("there are four approximations");
  }

  Value allLanes() { return i32(-1); }

  SmallVector<Value> elements(Value vector) {
    return llvm::map_to_vector(
        llvm::seq(cast<VectorType>(vector.getType()).getNumElements()),
        [&](int64_t index) { return element(vector, index); });
  }

  Value build(MmaOp op) {
    const MatrixInstruction &shape =
        *findMatrixInstruction(op.getInstruction());
    auto halfPairs = [&](Value words) {
      return llvm::map_to_vector(elements(words), [&](Value word) {
        return op.getBfloat() ? word : viewAs(word, getF16Type());
      });
    };
    SmallVector<Value> lhs = halfPairs(op.getLhs());
    SmallVector<Value> rhs = halfPairs(op.getRhs());
    SmallVector<Value> sums = elements(op.getAddend());
    auto type = LLVM::LLVMStructType::getLiteral(
        getContext(), SmallVector<Type>(sums.size(), getF32Type()));
    auto half = op.getBfloat() ? NVVM::MMATypes::bf16 : NVVM::MMATypes::f16;
    Value product = NVVM::MmaOp::create(
        *this, type, lhs, rhs, sums, {shape.m(), shape.n(), shape.k()},
        std::nullopt, std::nullopt, std::array{half, half}, std::nullopt);
    for (auto [index, sum] : llvm::enumerate(sums))
      sum = LLVM::ExtractValueOp::create(*this, product, index);
    return vector::FromElementsOp::create(*this, op.getType(), sums);
  }

  Value anyLane(Value condition) {
    return NVVM::VoteSyncOp::create(*this, getI1Type(), allLanes(), condition,
                                    NVVM::VoteSyncKind::any);
  }

  Value build(AnyOp op) { return anyLane(op.getCondition()); }

  Value shuffle(NVVM::ShflKind kind, Value source, Value lane) {
    Value lanes = allLanes();
    return NVVM::ShflOp::create(*this, getI32Type(), lanes, source, lane,
                                i32(target->lanes - 1), kind, nullptr);
  }

  Value fetch(Value source, Value lane) {
    return shuffle(NVVM::ShflKind::idx, source, lane);
  }

  Value build(UniformOp op) { return fetch(op.getSource(), i32(0)); }
  Value build(FetchOp op) { return fetch(op.getSource(), op.getLane()); }

  Value build(TotalOp op) {
    return NVVM::ReduxOp::create(*this, op.getType(), op.getSource(),
                                 NVVM::ReduxKind::ADD, allLanes());
  }

  Value build(ExchangeOp op) {
    return shuffle(NVVM::ShflKind::bfly, op.getSource(), i32(op.getMask()));
  }

  /// LLVM has no intrinsic for it.
  Value build(TransposeOp op) {
    return LLVM::InlineAsmOp::create(
               *this, op.getType(), op.getSource(),
               "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r",
               /*has_side_effects=*/true, /*is_align_stack=*/false,
               LLVM::TailCallKind::None, nullptr, nullptr)
        .getRes();
  }

  Value build(SyncOp) {
    NVVM::SyncWarpOp::create(*this, allLanes());
    return {};
  }

  Value build(LoadTransposedOp op) {
    constexpr int64_t matrices = 4, side = 8;
    auto type = LLVM::LLVMStructType::getLiteral(
        getContext(), SmallVector<Type>(matrices, getI32Type()));
    Value loaded = NVVM::LdMatrixOp::create(
        *this, type, toPointer(op.getAddress()), matrices, NVVM::MMALayout::col,
        getAttr<NVVM::LdStMatrixShapeAttr>(side, side),
        NVVM::LdStMatrixEltType::B16);
    return vector::FromElementsOp::create(
        *this, op.getType(),
        llvm::map_to_vector(llvm::seq(matrices), [&](int64_t index) -> Value {
          return LLVM::ExtractValueOp::create(*this, loaded, index);
        }));
  }

  Value build(WarmOp op) {
    NVVM::CpAsyncBulkPrefetchOp::create(*this, toPointer(op.getAddress()),
                                        op.getBytes(),
                                        /*l2CacheHint=*/nullptr);
    return {};
  }

  Value build(CopyOp op) {
    Value destination = toPointer(op.getDestination());
    Value source = toPointer(op.getSource());
    NVVM::CpAsyncOp::create(*this, destination, source, tile::widestAccess,
                            op.getCached() ? NVVM::LoadCacheModifierKind::CA
                                           : NVVM::LoadCacheModifierKind::CG,
                            select(op.getWanted(), i32(tile::widestAccess), 0));
    return {};
  }

  Value build(AwaitCopiesOp) {
    NVVM::CpAsyncCommitGroupOp::create(*this);
    NVVM::CpAsyncWaitGroupOp::create(*this, 0);
    return {};
  }

  Value build(PublishOp op) {
    if (op.getGlobal())
      NVVM::FenceProxyOp::create(*this, NVVM::ProxyKind::async_global,
                                 /*space=*/nullptr);
    else
      NVVM::FenceProxyOp::create(
          *this, NVVM::ProxyKind::async_shared,
          getAttr<NVVM::SharedSpaceAttr>(NVVM::SharedSpace::shared_cta));
    return {};
  }

  /// Before PTX 8.6, the destination must be named as the cluster's.
  Value build(BulkCopyOp op) {
    Value barrier = toPointer(op.getBarrier());
    Value destination = LLVM::AddrSpaceCastOp::create(
        *this,
        getType<LLVM::LLVMPointerType>(
            static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster)),
        toPointer(op.getDestination()));
    NVVM::MBarrierExpectTxOp::create(*this, barrier, op.getBytes());
    NVVM::CpAsyncBulkGlobalToSharedClusterOp::create(
        *this, destination, toPointer(op.getSource()), barrier, op.getBytes(),
        /*multicastMask=*/Value(), /*l2CacheHint=*/Value());
    return {};
  }

  Value build(InitBarrierOp op) {
    NVVM::MBarrierInitOp::create(*this, toPointer(op.getBarrier()),
                                 op.getCount(),
                                 /*predicate=*/nullptr);
    return {};
  }

  Value build(ArriveOp op) {
    Value barrier = toPointer(op.getBarrier());
    // This raises the count by one, until the copies have arrived.
    if (op.getAfterCopies())
      NVVM::CpAsyncMBarrierArriveOp::create(*this, barrier, /*noinc=*/false);
    NVVM::MBarrierArriveOp::create(*this, getI64Type(), barrier,
                                   /*count=*/Value());
    return {};
  }

  Value build(AwaitPhaseOp op) {
    Value barrier = toPointer(op.getBarrier());
    loopWhile(
        {},
        [&](ValueRange) {
          return isNot(NVVM::MBarrierTryWaitOp::create(
              *this, getI1Type(), barrier, op.getParity(), /*ticks=*/Value()));
        },
        [](ValueRange) { return SmallVector<Value>(); });
    return {};
  }

  Value build(VoteOp op) {
    Value some =
        NVVM::BarrierOp::create(
            *this, getI32Type(), /*barrierId=*/Value(),
            /*numberOfThreads=*/Value(),
            getAttr<NVVM::BarrierReductionAttr>(NVVM::BarrierReduction::OR),
            resize(op.getCondition(), getI32Type()))
            .getRes();
    // Only a wave's own vote tells ptxas that its lanes agree.
    return anyLane(isNot(equal(some, 0)));
  }

  Value build(GroupBarrierOp op) {
    // Each count of threads needs a barrier of its own, and 0 is the
    // workgroup's.
    constexpr int64_t firstOfSeveral = 9;
    Value id = add(op.getGroup(), op.getCount() == 1 ? 1 : firstOfSeveral);
    NVVM::BarrierOp::create(*this, Type(), id,
                            i32(op.getCount() * groupWaves * target->lanes),
                            /*reductionOp=*/nullptr,
                            /*reductionPredicate=*/Value());
    return {};
  }

  Value build(SetRegistersOp op) {
    using Action = NVVM::SetMaxRegisterAction;
    if (auto kernel = op->getParentOfType<gpu::GPUFuncOp>())
      kernel->setAttr(NVVM::NVVMDialect::getMaxnregAttrName(),
                      op.getBeforeAttr());
    NVVM::SetMaxRegisterOp::create(
        *this, op.getAfter(),
        op.getAfter() < op.getBefore() ? Action::decrease : Action::increase);
    return {};
  }

  Value build(AwaitLaunchOp op) {
    auto control = [&](NVVM::GridDepActionKind action) {
      NVVM::GriddepcontrolOp::create(*this, action);
    };
    if (!op.getBeside())
      control(NVVM::GridDepActionKind::wait);
    control(NVVM::GridDepActionKind::launch_dependents);
    if (!op.getBeside())
      return {};
    // As a wait does, this empties L1 of what earlier kernels have replaced.
    LLVM::FenceOp::create(*this, LLVM::AtomicOrdering::acq_rel, "device");
    Value next = add(NVVM::BlockIdXOp::create(*this, getI32Type()), 1);
    when(equal(next, NVVM::GridDimXOp::create(*this, getI32Type())), [&] {
      control(NVVM::GridDepActionKind::wait);
      NVVM::Exit::create(*this);
    });
    return {};
  }

  /// The instruction's selector has a nibble for each byte.
  Value build(PermuteBytesOp op) {
    Value nibbles = op.getSelector();
    if (!op.getNibbles()) {
      Value pairs = bitOr(nibbles, shiftRight(nibbles, 4));
      Value low = bitAnd(pairs, 0xFF);
      nibbles = bitOr(low, bitAnd(shiftRight(pairs, 8), 0xFF00));
    }
    return NVVM::PermuteOp::create(*this, op.getType(), op.getLow(),
                                   op.getHigh(), nibbles,
                                   NVVM::PermuteMode::DEFAULT);
  }

  Value build(ByteDotOp op) {
    auto kind = op.getWithSigns() ? NVVM::DotAccumulateType::SIGNED
                                  : NVVM::DotAccumulateType::UNSIGNED;
    Value lhs = viewAs(op.getLhs(), getI8Type());
    Value rhs = viewAs(op.getRhs(), getI8Type());
    return NVVM::DotAccumulate4WayOp::create(*this, op.getType(), lhs, kind,
                                             rhs, kind, op.getAddend());
  }

  Value build(Fp8ToHalfOp op) {
    Value codes =
        resize(shiftRight(op.getSource(), 16 * op.getHalf()), getI16Type());
    Value pair = NVVM::ConvertF8x2ToF16x2Op::create(
        *this, VectorType::get(2, getF16Type()), viewAs(codes, getI8Type()),
        /*relu=*/false, getType<Float8E4M3FNType>());
    return element(viewAs(pair, getI32Type()), 0);
  }
};

struct ConvertKVQToNVVMPass
    : impl::ConvertKVQToNVVMPassBase<ConvertKVQToNVVMPass> {
  void runOnOperation() override {
    // ptxas keeps a register alive from the kernel's start if some path leaves
    // it unset.
    getOperation().walk([](LLVM::PoisonOp op) {
      IRRewriter(op).replaceOpWithNewOp<LLVM::ZeroOp>(op, op.getType());
    });
    getOperation().walk([](gpu::GPUFuncOp kernel) {
      if (Attribute workgroups = kernel->removeAttr(tile::residentAttrName))
        kernel->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(), workgroups);
    });
    if (failed(NVVMLowering(getOperation()).run(Isa::NVPTX)))
      signalPassFailure();
  }
};
} // namespace

} // namespace mlir::kvq
