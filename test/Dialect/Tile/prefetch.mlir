// RUN: kvq-opt %s --kvq-prefetch -o %t
// RUN: FileCheck %s < %t
// RUN: kvq-opt %t --kvq-prefetch | diff %t -

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, r4, r5]>
!offsets = tensor<64x1xi64, #rows>
!tile = tensor<64x1xf32, #rows>

gpu.module @kernels {
  // The last step loads itself again.
  // CHECK-LABEL: func @load(
  // CHECK-SAME: %[[BEGIN:[^ ]+]]: i64, %[[END:[^ ]+]]: i64, %[[STEP:[^ ]+]]: i64)
  // CHECK-NEXT: %[[FIRST:.+]] = kvq_tile.load %{{.+}}[%[[BEGIN]]]
  // CHECK-NEXT: scf.for %[[I:[^ ]+]] = {{.*}}, %[[NOW:[^ ]+]] = %[[FIRST]])
  // CHECK-NEXT: %[[NEXT:.+]] = arith.addi %[[I]], %[[STEP]]
  // CHECK-NEXT: %[[EXISTS:.+]] = arith.cmpi ult, %[[NEXT]], %[[END]]
  // CHECK-NEXT: %[[AT:.+]] = arith.select %[[EXISTS]], %[[NEXT]], %[[I]]
  // CHECK-DAG: %[[SUM:.+]] = arith.addf %{{.+}}, %[[NOW]]
  // CHECK-DAG: %[[AHEAD:.+]] = kvq_tile.load %{{.+}}[%[[AT]]]
  // CHECK: scf.yield %[[SUM]], %[[AHEAD]]
  // CHECK-NEXT: }{{$}}
  gpu.func @load(%p: !llvm.ptr<1>, %rows: !offsets, %zero: !tile, %begin: i64, %end: i64,
                 %step: i64) -> !tile {
    %total = scf.for %i = %begin to %end step %step iter_args(%sum = %zero) -> !tile : i64 {
      %x = kvq_tile.load %p[%i] + %rows align 4 : !offsets to !tile
      %new = arith.addf %sum, %x : !tile
      scf.yield %new : !tile
    } {kvq_tile.streaming}
    gpu.return %total : !tile
  }

  // The table is read two steps early, so that the load never waits for it.
  // CHECK-LABEL: func @through_a_table(
  // CHECK: kvq_tile.read
  // CHECK: %[[FIRST:.+]] = kvq_tile.load
  // CHECK: %[[SECOND:.+]] = kvq_tile.read
  // CHECK: scf.for {{.*}} = %[[FIRST]], %[[BLOCK:[^ ]+]] = %[[SECOND]])
  // CHECK-DAG: %[[BASE:.+]] = arith.extui %[[BLOCK]]
  // CHECK-DAG: %[[AHEAD:.+]] = kvq_tile.load %{{.+}}[%[[BASE]]]
  // CHECK-DAG: %[[FURTHER:.+]] = kvq_tile.read
  // CHECK: scf.yield %{{.+}}, %[[AHEAD]], %[[FURTHER]]
  gpu.func @through_a_table(%p: !llvm.ptr<1>, %table: !llvm.ptr<1>, %rows: !offsets, %zero: !tile,
                            %begin: i64, %end: i64, %step: i64) -> !tile {
    %total = scf.for %i = %begin to %end step %step iter_args(%sum = %zero) -> !tile : i64 {
      %block = kvq_tile.read %table[%i]
      %base = arith.extui %block : i32 to i64
      %x = kvq_tile.load %p[%base] + %rows align 4 : !offsets to !tile
      %new = arith.addf %sum, %x : !tile
      scf.yield %new : !tile
    } {kvq_tile.streaming}
    gpu.return %total : !tile
  }

  // CHECK-LABEL: func @unmarked(
  // CHECK-NEXT: scf.for %[[I:[^ ]+]] =
  // CHECK-NEXT: kvq_tile.load %{{.+}}[%[[I]]]
  gpu.func @unmarked(%p: !llvm.ptr<1>, %rows: !offsets, %zero: !tile, %begin: i64, %end: i64,
                     %step: i64) -> !tile {
    %last = scf.for %i = %begin to %end step %step iter_args(%old = %zero) -> !tile : i64 {
      %x = kvq_tile.load %p[%i] + %rows align 4 : !offsets to !tile
      scf.yield %x : !tile
    }
    gpu.return %last : !tile
  }

  // CHECK-LABEL: func @writes(
  // CHECK-NEXT: scf.for %[[I:[^ ]+]] =
  // CHECK-NEXT: kvq_tile.read %{{.+}}[%[[I]]]
  // CHECK-NEXT: kvq_tile.write
  gpu.func @writes(%p: !llvm.ptr<1>, %begin: i64, %end: i64, %step: i64) {
    scf.for %i = %begin to %end step %step : i64 {
      %x = kvq_tile.read %p[%i]
      kvq_tile.write %x, %p[%end]
    } {kvq_tile.streaming}
    gpu.return
  }

  // CHECK-LABEL: func @carried_address(
  // CHECK-NEXT: scf.for {{.*}} iter_args(%[[ROWS:[^ ]+]] = %{{[^,]+}})
  // CHECK-NEXT: kvq_tile.load {{.*}} + %[[ROWS]]
  gpu.func @carried_address(%p: !llvm.ptr<1>, %first: !offsets, %begin: i64, %end: i64,
                            %step: i64) -> !offsets {
    %last = scf.for %i = %begin to %end step %step iter_args(%rows = %first) -> !offsets : i64 {
      %next = kvq_tile.load %p[%i] + %rows align 8 : !offsets to !offsets
      scf.yield %next : !offsets
    } {kvq_tile.streaming}
    gpu.return %last : !offsets
  }
}
