#ifndef KVQ_CONVERSION_KVQTOIREE_PASSES_TD
#define KVQ_CONVERSION_KVQTOIREE_PASSES_TD

include "mlir/Pass/PassBase.td"

def ConvertKVQToIREEDispatchPass
    : Pass<"convert-kvq-to-iree-dispatch", "::mlir::ModuleOp"> {
  let summary = "Turns kvq ops into dispatches that IREE launches";
  let description = [{
    After `--inline`, `--kvq-unroll-layers`, `--kvq-check-formats` and
    `--kvq-fuse-rotation`, each op becomes one `flow.dispatch` for each of its
    launches, and all other ops are left to IREE. Ops that differ only in their
    operands' values share their kernels.

    - For a GPU, the kernels are compiled into a `hal.executable.source`.
    - For `cpu`, a `stream.executable` holds each op's reference as linalg on
      buffers, which IREE compiles for one workgroup.

    What a kernel writes is a tied result, so a cache is updated in place. A
    write that would not reach the caller's cache is an error. What kvq's
    runtime would check of dynamic extents becomes a `util.status.check_ok`,
    which no level of optimization removes.

    An argument with the unit attribute `kvq.weight` becomes the IREE parameter of
    its `kvq.name`, in the scope `model`.

    IREE's ops are built unregistered and print in generic form. The pass
    therefore lets its context hold unregistered dialects.
  }];
  let options = [
    Option<"chip", "chip", "std::string", "\"\"",
           "The chip, as kvq-compile's --chip names it">,
    Option<"pipelineOptions", "pipeline-options", "std::string", "\"\"",
           "Options of the chip's pipeline, in braces">];
}

#endif // KVQ_CONVERSION_KVQTOIREE_PASSES_TD
