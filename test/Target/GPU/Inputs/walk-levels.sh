# walk-levels.sh <program> <chip>
program=$1 chip=$2

# step <level> <passes>: the passes lead from the level before to this one.
step() {
  kvq-compile "$program" --chip "$chip" --emit "$1" | kvq-opt -o "$1.mlir"
  kvq-opt "$before.mlir" --pass-pipeline="builtin.module($2)" | diff -u "$1.mlir" -
  before=$1
}

kvq-compile "$program" --chip "$chip" --emit graph -o graph.mlir
before=graph
step fused kvq-fuse-rotation
step lowering "kvq-select-lowering{chip=$chip remarks=false},kvq-select-schedule"
step workgroup "kvq-outline-kernels{chip=$chip}"
expand=kvq-expand-variants,kvq-expand-softmax,kvq-expand-codes,kvq-assign-layouts
clean=loop-invariant-code-motion,cse
step tile "gpu.module($expand,$clean,kvq-stage-in-lds),kvq-expand-paging,gpu.module($clean,kvq-allocate-lds,kvq-insert-barriers)"
step scheduled "gpu.module(kvq-divide-work,kvq-prefetch,cse,kvq-order-wide-tiles)"
step lane "gpu.module(kvq-distribute-to-lanes,cse,kvq-sink-to-waves,kvq-recompute-indices,kvq-interleave-decode)"
step target "gpu.module(convert-kvq-to-amdgpu)"

# The whole pipeline picks up from any level.
kvq-compile "$program" --chip "$chip" --emit isa -o isa.mlir
for level in graph fused lowering workgroup tile scheduled lane target isa; do
  kvq-opt "$level.mlir" --kvq-to-rocdl="chip=$chip remarks=false" -o finished.mlir
  diff <(grep -c rocdl.mfma isa.mlir) <(grep -c rocdl.mfma finished.mlir)
done
grep -q rocdl.mfma isa.mlir
