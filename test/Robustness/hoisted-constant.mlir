// RUN: not kvq-opt %s --kvq-bufferize-for-cpu 2>&1 | FileCheck %s
// RUN: not kvq-compile %s --chip gfx950 -o %t 2>&1 | FileCheck %s

// Folding merges the two constants and erases their locations.
// CHECK: hoisted-constant.mlir:{{[0-9:]+}} error: {{op was not bufferized|'tensor.insert_slice' op has no kernel}}
!rows = tensor<2x4xf32>
!row = tensor<1x4xf32>
func.func @f(%x: !rows) -> !rows {
  %first = ub.poison : !row
  %half = tensor.insert_slice %first into %x[0, 0] [1, 4] [1, 1] : !row into !rows
  %second = ub.poison : !row
  %all = tensor.insert_slice %second into %half[1, 0] [1, 4] [1, 1] : !row into !rows
  return %all : !rows
}
