// RUN: kvq-opt %s --convert-kvq-to-nvvm --split-input-file --verify-diagnostics | FileCheck %s

gpu.module @kernels attributes {kvq_tile.chip = "sm_90"} {
  // The whole product is one piece of text, so that nothing can touch its registers before the wait.
  // CHECK-LABEL: gpu.func @product
  // CHECK: llvm.inline_asm {{.*}}wgmma.fence{{.*}}m64n8k16.f32.bf16.bf16{{.*}}m64n8k16{{.*}}wgmma.wait_group
  gpu.func @product(%lhs: i32, %rhs: vector<8xi32>, %sums: vector<4xf32>) {
    %0 = kvq_lane.lds_mma %lhs * %rhs + %sums
        {bfloat, lhs_offsets = array<i32: 0, 32>, rhs_offsets = array<i32>}
        : (i32, vector<8xi32>, vector<4xf32>) -> vector<4xf32>
    gpu.return
  }

  // Two products share each descriptor, whose strides are those of plain blocks.
  // CHECK-LABEL: gpu.func @blocks
  // CHECK: nvvm.ldmatrix {{.*}}layout = #nvvm.mma_layout<col>, num = 4
  // CHECK: llvm.inline_asm {{.*}}{low, 64}{{.*}}m64n8k16{{.*}} {$0, $1, $2, $3}, {{.*}} {$4, $5, $6, $7}, {{.*}}, b, 0, 1, 1, 1;
  gpu.func @blocks(%lhs: i32, %rhs: vector<8xi32>) {
    %codes = kvq_lane.load_transposed %lhs : vector<4xi32>
    %0 = kvq_lane.lds_mma %lhs * %rhs
        {blocks, transposed, stride = 1024 : i32, lhs_offsets = array<i32: 0>, rhs_offsets = array<i32>}
        : (i32, vector<8xi32>) -> vector<8xf32>
    gpu.return
  }

  // CHECK-LABEL: gpu.func @vote
  // CHECK: nvvm.barrier #nvvm.reduction<or>
  // CHECK: nvvm.vote.sync any
  gpu.func @vote(%condition: i1) {
    %0 = kvq_lane.vote %condition
    gpu.return
  }

  // CHECK-LABEL: gpu.func @beside
  // CHECK-NEXT: nvvm.griddepcontrol{{ +}}launch_dependents
  // CHECK-NEXT: llvm.fence
  // CHECK: scf.if
  // CHECK-NEXT: nvvm.griddepcontrol{{ +}}wait
  gpu.func @beside() {
    kvq_lane.await_launch beside
    gpu.return
  }

  // CHECK-LABEL: gpu.func @hand_over
  // CHECK: nvvm.griddepcontrol{{ +}}wait
  // CHECK: nvvm.setmaxregister{{ +}}decrease 40
  // CHECK: nvvm.mbarrier.init
  // CHECK: nvvm.mbarrier.try_wait
  // CHECK: nvvm.cp.async.shared.global
  // CHECK: nvvm.cp.async.wait.group 0
  // CHECK: nvvm.fence.proxy
  // CHECK: nvvm.cp.async.mbarrier.arrive
  // CHECK: nvvm.barrier id =
  gpu.func @hand_over(%place: i32, %number: i32, %source: i64, %wanted: i1) {
    kvq_lane.await_launch
    kvq_lane.set_registers from 128 to 40
    kvq_lane.init_barrier %place, %number
    kvq_lane.await_phase %place, %number
    kvq_lane.copy %place, %source, %wanted
    kvq_lane.await_copies
    kvq_lane.publish
    kvq_lane.arrive %place {after_copies}
    kvq_lane.group_barrier %number
    gpu.return
  }
}

// -----

func.func @too_few_words(%lhs: i32, %rhs: vector<4xi32>) {
  // expected-error @+1 {{expected an offset or 4 words of the right operand for each}}
  %0 = kvq_lane.lds_mma %lhs * %rhs {lhs_offsets = array<i32: 0, 32>, rhs_offsets = array<i32>}
      : (i32, vector<4xi32>) -> vector<4xf32>
  return
}

// -----

func.func @odd_registers() {
  // expected-error @+1 {{expected a multiple of 8 registers from 24 on, but got 42}}
  kvq_lane.set_registers from 128 to 42
  return
}
