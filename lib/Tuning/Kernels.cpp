#include "Kernels.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/ScopedPrinter.h"

namespace mlir::kvq::tuning {

static LayerConfig describeLayer(const wg::Sweep &sweep) {
  const wg::Batch &batch = sweep.batch;
  const CacheType cache = batch.cache.getType();
  LayerConfig layer{.preset = llvm::to_string(cache.getFormat()),
                    .dtype = "bf16",
                    .headDim = cache.getHeadDim(),
                    .queryHeads = sweep.queryHeads,
                    .kvHeads = cache.getKvHeads(),
                    .blockSize = cache.getBlockSize(),
                    .maxQueryLength = batch.maxQueryLen,
                    .rawChunk = batch.chunkKey != nullptr,
                    .valueDim = cache.getValueDim(),
                    .latent = batch.format().isLatent,
                    .sparse = batch.isSparse()};
  if (batch.window != 0)
    layer.window = batch.window;
  if (batch.lookahead != 0)
    layer.lookahead = batch.lookahead;
  if (auto cap = cast<PagedAttentionOp>(batch.op).getSoftCap())
    layer.softCap = cap->convertToDouble();
  return layer;
}

FailureOr<std::vector<Kernel>> listKernels(ModuleOp program,
                                           const Backend &backend) {
  const OwningOpRef<ModuleOp> lowered = program.clone();
  if (failed(emitLevel(*lowered, backend, "lowering", llvm::nulls())))
    return failure();
  std::vector<Kernel> kernels;
  const WalkResult walked = lowered.get().walk([&](PagedAttentionOp op) {
    const auto sweeps = wg::Sweep::list(op);
    if (failed(sweeps))
      return WalkResult::interrupt();
    const size_t earlier = kernels.size();
    for (const wg::Sweep &sweep : *sweeps) {
      std::optional<std::string> description = describeForTuning(sweep);
      if (!description)
        continue;
      LayerConfig layer = describeLayer(sweep);
      std::string title =
          llvm::formatv("{0}, {1} / {2} heads of {3}", sweep.name(),
                        layer.queryHeads, layer.kvHeads, layer.headDim);
      kernels.push_back({std::move(*description), std::move(title), sweep.kind,
                         sweep.target, std::move(layer), sweep.schedule});
    }
    if (kernels.size() == earlier)
      emitWarning(op.getLoc(), "attention with a score region or a fused query "
                               "is not tuned, and keeps its default schedules");
    return WalkResult::advance();
  });
  if (walked.wasInterrupted())
    return failure();
  return kernels;
}

} // namespace mlir::kvq::tuning
