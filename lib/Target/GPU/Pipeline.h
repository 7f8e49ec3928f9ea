// The levels between fused graph IR and the LLVM dialect.

#ifndef KVQ_LIB_TARGET_GPU_PIPELINE_H
#define KVQ_LIB_TARGET_GPU_PIPELINE_H

#include "kvq/Conversion/TunedSchedules.h"
#include "kvq/Target/GPU/GPU.h"
#include "mlir/Pass/PassOptions.h"

namespace mlir::kvq {

/// Those of --kvq-select-schedule.
struct ScheduleOptions : PassPipelineOptions<ScheduleOptions> {
  static inline const SelectSchedulePassOptions tiling;

  SelectSchedulePassOptions forPass() const {
    return {splits,      groupQueries, stepTokens,  waves,       workgroups,
            waveQueries, warm,         cooperative, sharedTokens};
  }

  TunedSchedules tuned;
  Option<unsigned> splits{*this, "splits"};
  Option<bool> groupQueries{*this, "group-queries",
                            llvm::cl::init(tiling.groupQueries)};
  Option<unsigned> stepTokens{*this, "step-tokens"};
  Option<unsigned> waves{*this, "waves"};
  Option<unsigned> workgroups{*this, "workgroups"};
  Option<unsigned> waveQueries{*this, "wave-queries"};
  Option<bool> warm{*this, "warm", llvm::cl::init(tiling.warm)};
  Option<bool> cooperative{*this, "cooperative",
                           llvm::cl::init(tiling.cooperative)};
  Option<int> sharedTokens{*this, "shared-tokens",
                           llvm::cl::init(tiling.sharedTokens)};
};

/// Each but the last goes to the pass that has an option of that name.
struct GPUPipelineOptions : ScheduleOptions {
  static inline const SelectLoweringPassOptions selection;

  Option<std::string> chip{*this, "chip"};
  Option<std::string> key{*this, "key"};
  Option<std::string> value{*this, "value"};
  Option<bool> pairLut{*this, "pair-lut", llvm::cl::init(selection.pairLut)};
  Option<bool> scaledMfma{*this, "scaled-mfma",
                          llvm::cl::init(selection.scaledMfma)};
  Option<bool> wideMfma{*this, "wide-mfma", llvm::cl::init(selection.wideMfma)};
  Option<unsigned> queryTerms{*this, "query-terms",
                              llvm::cl::init(selection.queryTerms)};
  Option<unsigned> productBits{*this, "product-bits",
                               llvm::cl::init(selection.productBits)};
  Option<bool> remarks{*this, "remarks", llvm::cl::init(selection.remarks)};
  Option<bool> prefetch{*this, "prefetch", llvm::cl::init(true)};
};

/// The stages refer to `options`.
SmallVector<Stage> getGPUStages(const Target &target,
                                const GPUPipelineOptions &options);

} // namespace mlir::kvq

#endif // KVQ_LIB_TARGET_GPU_PIPELINE_H
