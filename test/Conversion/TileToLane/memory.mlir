// RUN: kvq-opt %s --kvq-distribute-to-lanes | FileCheck %s --implicit-check-not=llvm.load --implicit-check-not=llvm.store

#wide = #kvq_tile.layout<registers = [c0, c1, c2, c3, c4], lanes = [r0, r1, r2, r3, c5, c6]>
#narrow = #kvq_tile.layout<registers = [c0, c3], lanes = [r0, r1, r2, r3, c1, c2]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
!offsets = tensor<16x1xi64, #rows>
!mask = tensor<16x1xi1, #rows>
!wide = tensor<16x128xi8, #wide>

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  // A lane's 32 neighbouring bytes take two of the widest accesses, aligned or not.
  // CHECK-LABEL: func @wide(
  // CHECK-COUNT-2: llvm.load %{{.+}} {alignment = 2 : i64} : !llvm.ptr<1> -> vector<4xi32>
  // CHECK: scf.if
  // CHECK-COUNT-2: llvm.store {{.*}} {alignment = 16 : i64} : vector<4xi32>
  gpu.func @wide(%p: !llvm.ptr<1>, %at: i64, %wanted: i1) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %offsets = tensor.splat %at : !offsets
    %mask = tensor.splat %wanted : !mask
    %x = kvq_tile.load %p[%at] + %offsets align 2 : !offsets to !wide
    kvq_tile.store %x, %p + %offsets if %mask align 16 : !wide, !offsets, !mask
    gpu.return
  }

  // Only pairs of columns are neighbours within a lane.
  // CHECK-LABEL: func @narrow(
  // CHECK-COUNT-2: llvm.load %{{.+}} {alignment = 2 : i64} : !llvm.ptr<1> -> i16
  // CHECK-COUNT-2: llvm.load %{{.+}} {alignment = 8 : i64} : !llvm.ptr<1> -> vector<2xf32>
  gpu.func @narrow(%p: !llvm.ptr<1>, %at: i64) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %offsets = tensor.splat %at : !offsets
    %bytes = kvq_tile.load %p[%at] + %offsets align 16 : !offsets to tensor<16x16xi8, #narrow>
    %floats = kvq_tile.load %p[%at] + %offsets align 16 : !offsets to tensor<16x16xf32, #narrow>
    gpu.return
  }

  // The lane decides which band a row is in.
  // CHECK-LABEL: func @bands(
  // CHECK: %[[BASE:.+]] = arith.select %{{.+}}, %arg1, %arg2 : i64
  // CHECK: llvm.getelementptr %{{.+}}[%[[BASE]]]
  // CHECK: llvm.load
  gpu.func @bands(%p: !llvm.ptr<1>, %low: i64, %high: i64) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %offsets = arith.constant dense<0> : !offsets
    %x = kvq_tile.load %p[%low, %high] + %offsets align 4 : !offsets to tensor<16x1xf32, #rows>
    gpu.return
  }

  // Of the lanes that hold copies, only the first writes.
  // CHECK-LABEL: func @copies(
  // CHECK: %[[COPY_BITS:.+]] = arith.constant 48 : i32
  // CHECK: arith.andi %{{.+}}, %[[COPY_BITS]]
  // CHECK: scf.if
  // CHECK: llvm.store
  gpu.func @copies(%p: !llvm.ptr<1>, %at: i64, %wanted: i1) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %offsets = tensor.splat %at : !offsets
    %mask = tensor.splat %wanted : !mask
    kvq_tile.store %offsets, %p + %offsets if %mask align 8 : !offsets, !offsets, !mask
    gpu.return
  }
}
