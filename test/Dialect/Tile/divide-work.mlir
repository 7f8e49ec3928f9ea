// RUN: kvq-opt %s --kvq-divide-work | FileCheck %s --implicit-check-not=for_each_split
// RUN: sed 's/attributes {kvq_tile.chip = "gfx942"}//' %s | not kvq-opt --kvq-divide-work 2>&1 \
// RUN:   | FileCheck %s --check-prefix=CHIP

// CHIP: error: expected the chip to be one of {{.*}}, but got none

gpu.module @kernels attributes {kvq_tile.chip = "gfx942"} {
  // A worker reads only its own sequence's length.
  // CHECK-LABEL: func @splits(
  // CHECK-SAME: %[[LENGTHS:.+]]: !llvm.ptr<1>, %[[OUT:.+]]: !llvm.ptr<1>, %[[WORKER:.+]]: i32, %[[BATCH:.+]]: i32, %[[LIMIT:.+]]: i32, %
  // CHECK: %[[THREE:.+]] = arith.constant 3 : i32
  // CHECK: %[[SEQUENCE:.+]] = arith.divui %[[WORKER]], %[[THREE]]
  // CHECK: %[[EXISTS:.+]] = arith.cmpi ult, %[[SEQUENCE]], %[[BATCH]]
  // CHECK: scf.if %[[EXISTS]]
  // CHECK: %[[RAW:.+]] = kvq_tile.read %[[LENGTHS]]
  // CHECK: %[[POSITIVE:.+]] = arith.maxsi %[[RAW]]
  // CHECK: %[[LENGTH:.+]] = arith.minui %[[POSITIVE]], %[[LIMIT]]
  // CHECK-NOT: scf.{{for|while}}
  // CHECK: scf.if
  // CHECK: %[[END:.+]] = arith.minui %{{.+}}, %[[LENGTH]]
  // CHECK-NEXT: kvq_tile.write %[[END]], %[[OUT]]
  gpu.func @splits(%lengths: !llvm.ptr<1>, %out: !llvm.ptr<1>, %worker: i32, %batch: i32,
                   %limit: i32, %at: i64) {
    kvq_tile.for_each_split of %worker lengths %lengths[%batch] up to %limit
        attributes {step = 32, splits = 3} {
    ^bb0(%sequence: i32, %length: i32, %begin: i32, %end: i32):
      kvq_tile.write %end, %out[%at]
    }
    gpu.return
  }

  // A worker counts the batch's steps, finds the lane's run of sequences that has its first
  // one, then that sequence, and walks on from there.
  // CHECK-LABEL: func @workers(
  // CHECK-SAME: %[[LENGTHS:.+]]: !llvm.ptr<1>, %[[OUT:.+]]: !llvm.ptr<1>, %[[WORKER:.+]]: i32, %[[BATCH:.+]]: i32, %{{.+}}: i32, %
  // CHECK: %[[PADDED:.+]] = arith.addi %[[BATCH]], %c63_i32
  // CHECK: %[[EACH:.+]] = arith.divui %[[PADDED]], %c64_i32
  // CHECK: scf.for %{{.+}} to %[[EACH]]
  // CHECK: kvq_tile.load %[[LENGTHS]]{{.*}} to tensor<64x1xi32,
  // CHECK: %[[STEPS:.+]] = kvq_tile.scalar
  // CHECK: arith.divui %[[STEPS]], %c20_i32
  // CHECK: scf.if
  // CHECK-NOT: kvq_tile.load
  // CHECK: kvq_tile.prefix_sum
  // CHECK: %[[LATER:.+]]:3 = scf.for
  // CHECK: kvq_tile.load %[[LENGTHS]]
  // CHECK: kvq_tile.prefix_sum
  // CHECK: %[[FIRST:.+]] = arith.addi %{{.+}}, %[[LATER]]#0
  // CHECK: scf.while (%{{.+}} = %[[FIRST]],
  // CHECK: ^bb0(%[[SEQUENCE:[^:]+]]: i32,
  // CHECK: scf.if
  // CHECK: kvq_tile.write %[[SEQUENCE]], %[[OUT]]
  gpu.func @workers(%lengths: !llvm.ptr<1>, %out: !llvm.ptr<1>, %worker: i32, %batch: i32,
                    %limit: i32, %at: i64) {
    kvq_tile.for_each_split of %worker lengths %lengths[%batch] up to %limit
        attributes {step = 32, workers = 20} {
    ^bb0(%sequence: i32, %length: i32, %begin: i32, %end: i32):
      kvq_tile.write %sequence, %out[%at]
    }
    gpu.return
  }

  // After an empty sequence, the lanes look for the next one that has steps.
  // CHECK-LABEL: func @sparse(
  // CHECK: scf.while
  // CHECK: kvq_tile.write
  // CHECK: scf.if
  // CHECK: kvq_tile.load
  // CHECK: kvq_tile.reduce {{ *}}min
  gpu.func @sparse(%lengths: !llvm.ptr<1>, %out: !llvm.ptr<1>, %worker: i32, %batch: i32,
                   %limit: i32, %at: i64) {
    kvq_tile.for_each_split of %worker lengths %lengths[%batch] up to %limit
        attributes {step = 32, workers = 20, sparse} {
    ^bb0(%sequence: i32, %length: i32, %begin: i32, %end: i32):
      kvq_tile.write %sequence, %out[%at]
    }
    gpu.return
  }

  // Where a start costs steps, a second count tells whether each worker can have a piece of one sequence.
  // CHECK-LABEL: func @pieces(
  // CHECK-COUNT-2: scf.for
  // CHECK: %[[PIECES:.+]] = kvq_tile.scalar
  // CHECK: %[[FIT:.+]] = arith.cmpi ule, %[[PIECES]], %c20_i32
  // CHECK: arith.select %[[FIT]], %[[PIECES]],
  gpu.func @pieces(%lengths: !llvm.ptr<1>, %out: !llvm.ptr<1>, %worker: i32, %batch: i32,
                   %limit: i32, %at: i64) {
    kvq_tile.for_each_split of %worker lengths %lengths[%batch] up to %limit
        attributes {step = 32, workers = 20, start_cost = 2} {
    ^bb0(%sequence: i32, %length: i32, %begin: i32, %end: i32):
      kvq_tile.write %sequence, %out[%at]
    }
    gpu.return
  }

  // Sequences of one length need no search.
  // CHECK-LABEL: func @equal(
  // CHECK-NOT: tensor
  // CHECK: kvq_tile.write
  gpu.func @equal(%out: !llvm.ptr<1>, %worker: i32, %batch: i32, %limit: i32, %at: i64) {
    kvq_tile.for_each_split of %worker [%batch] up to %limit attributes {step = 32, workers = 20} {
    ^bb0(%sequence: i32, %length: i32, %begin: i32, %end: i32):
      kvq_tile.write %sequence, %out[%at]
    }
    gpu.return
  }

  // CHECK-LABEL: func @nothing_to_divide(
  // CHECK-NEXT: kvq_tile.write
  // CHECK-NEXT: gpu.return
  gpu.func @nothing_to_divide(%out: !llvm.ptr<1>, %word: i32, %at: i64) {
    kvq_tile.write %word, %out[%at]
    gpu.return
  }
}

gpu.module @one_l2 attributes {kvq_tile.chip = "sm_90"} {
  // The walk starts after the first sequence, unless the share ends within that.
  // CHECK-LABEL: func @ascending(
  // CHECK-COUNT-2: kvq_tile.prefix_sum
  // CHECK: }
  // CHECK: %[[FIRST:.+]] = arith.addi %{{.+}}, %{{.+}}#0
  // CHECK: %[[NEXT:.+]] = arith.addi %[[FIRST]], %c1_i32
  // CHECK: %[[START:.+]] = arith.select %{{.+}}, %[[FIRST]], %[[NEXT]]
  // CHECK: scf.while (%{{.+}} = %[[START]],
  // CHECK: kvq_tile.write
  // CHECK: arith.select %{{.+}}, %[[FIRST]],
  gpu.func @ascending(%lengths: !llvm.ptr<1>, %out: !llvm.ptr<1>, %worker: i32, %batch: i32,
                      %limit: i32, %at: i64) {
    kvq_tile.for_each_split of %worker lengths %lengths[%batch] up to %limit
        attributes {step = 32, workers = 20, ascending} {
    ^bb0(%sequence: i32, %length: i32, %begin: i32, %end: i32):
      kvq_tile.write %sequence, %out[%at]
    }
    gpu.return
  }
}
