// RUN: kvq-opt %s --kvq-expand-copies | FileCheck %s

// CHECK-LABEL: func @copy(
// CHECK-NEXT: linalg.copy ins(%arg0 : {{.*}}) outs(%arg1 :
// CHECK-NEXT: return
func.func @copy(%from: memref<2x4xf32>, %to: memref<2x4xf32, strided<[?, 1]>>) {
  memref.copy %from, %to : memref<2x4xf32> to memref<2x4xf32, strided<[?, 1]>>
  return
}
