// RUN: kvq-opt %s --convert-kvq-to-amdgpu | FileCheck %s --implicit-check-not=kvq_lane

gpu.module @kernels attributes {kvq_tile.chip = "gfx950"} {
  // CHECK-LABEL: func @matrix(
  // CHECK: amdgpu.mfma 16x16x32 {{.*}} : vector<8xf16>, vector<8xf16>, vector<4xf32>
  // CHECK: amdgpu.scaled_mfma 16x16x128 {{.*}} vector<32xf4E2M1FN>, {{.*}} vector<32xf8E4M3FN>
  gpu.func @matrix(%a: vector<4xi32>, %b: vector<8xi32>, %c: vector<4xf32>, %scale: i32) {
    %0 = kvq_lane.mma "mfma_16x16x32_f16" %a * %a + %c : vector<4xi32>, vector<4xi32>, vector<4xf32>
    %1 = kvq_lane.mma "mfma_scale_16x16x128_fp4_fp8" %a * %b + %c scales %scale, %scale
        : vector<4xi32>, vector<8xi32>, vector<4xf32>
    gpu.return
  }

  // A swizzle reaches only 32 lanes.
  // CHECK-LABEL: func @bulk(
  // CHECK: amdgpu.swizzle_bitmode %[[WORD:.+]] 31 0 1
  // CHECK: arith.xori
  // CHECK: rocdl.ds_bpermute %{{.+}}, %[[WORD]]
  gpu.func @bulk(%words: vector<4xi32>) {
    %word = vector.extract %words[0] : i32 from vector<4xi32>
    %0 = kvq_lane.exchange %word xor 1
    %1 = kvq_lane.exchange %word xor 32
    gpu.return
  }

  // CHECK-LABEL: func @wave(
  // CHECK: amdgpu.dpp %arg0 %arg0 quad_perm([2 : i32, 3 : i32, 0 : i32, 1 : i32])
  // CHECK: %[[LOW:.+]] = amdgpu.dpp %{{.+}} %arg0 row_shl(4 : i32) {bank_mask = 5
  // CHECK: amdgpu.dpp %[[LOW]] %arg0 row_shr(4 : i32) {bank_mask = 10
  // CHECK: amdgpu.dpp %arg0 %arg0 row_ror(8 : i32)
  // CHECK: amdgpu.permlane_swap %arg0 16
  // CHECK: amdgpu.permlane_swap %arg0 32
  // CHECK: rocdl.ballot %arg1 : i64
  // CHECK: rocdl.readfirstlane %arg0
  // CHECK: llvm.fence syncscope("wavefront") acq_rel
  gpu.func @wave(%word: i32, %flag: i1) {
    %by2 = kvq_lane.exchange %word xor 2
    %by4 = kvq_lane.exchange %word xor 4
    %by8 = kvq_lane.exchange %word xor 8
    %by16 = kvq_lane.exchange %word xor 16
    %by32 = kvq_lane.exchange %word xor 32
    %2 = kvq_lane.any %flag
    %3 = kvq_lane.uniform %word
    kvq_lane.sync
    gpu.return
  }

  // v_perm_b32 takes the high word first.
  // CHECK-LABEL: func @words(
  // CHECK: "llvm.amdgcn.perm"(%arg1, %arg0, %arg2)
  // CHECK: "llvm.amdgcn.udot4"(%arg0, %arg1, %arg2,
  // CHECK: "llvm.amdgcn.fdot2"
  // CHECK: amdgpu.scaled_ext_packed %{{.+}}[3], %arg3 : vector<8xf4E2M1FN> to vector<2xf16>
  // CHECK-COUNT-2: rocdl.cvt.pk.fp8.f32
  // CHECK: rocdl.cvt.pk.f32.fp8 %arg0[true]
  gpu.func @words(%a: i32, %b: i32, %c: i32, %x: f32, %four: vector<4xf32>) {
    %0 = kvq_lane.permute_bytes %a, %b, %c
    %1 = kvq_lane.byte_dot %a, %b, %c
    %2 = kvq_lane.half_dot %a, %b, %x
    %3 = kvq_lane.from_fp4 %a[3], %x
    %4 = kvq_lane.to_fp8 %four : vector<4xf32>
    %5 = kvq_lane.from_fp8 %a[1]
    gpu.return
  }

  // CHECK-LABEL: func @approximate(
  // CHECK-COUNT-2: rocdl.exp2
  // CHECK: rocdl.log
  // CHECK: "llvm.amdgcn.rsq"
  // CHECK: rocdl.rcp %arg1
  gpu.func @approximate(%pair: vector<2xf32>, %x: f32, %y: f32) {
    %0 = math.exp2 %pair fastmath<afn> : vector<2xf32>
    %1 = math.log2 %x fastmath<afn> : f32
    %2 = math.rsqrt %x fastmath<afn> : f32
    %3 = arith.divf %y, %x fastmath<afn> : f32
    gpu.return
  }

  // CHECK-LABEL: func @far_offset(
  // CHECK: %[[FAR:.+]] = llvm.inline_asm "", "=s,0"
  // CHECK: scf.for %[[PAGE:[a-z0-9]+]]
  // CHECK: %[[START:.+]] = llvm.getelementptr %arg0[%[[PAGE]]]
  // CHECK-NEXT: llvm.getelementptr %[[START]][%[[FAR]]]
  // CHECK: %[[NEAR:.+]] = arith.addi
  // CHECK-NEXT: llvm.getelementptr %arg0[%[[NEAR]]]
  gpu.func @far_offset(%cache: !llvm.ptr<1>, %n: i64) {
    %far = arith.constant 4096 : i64
    %near = arith.constant 4095 : i64
    scf.for %page = %n to %n step %n : i64 {
      %0 = arith.addi %page, %far : i64
      %1 = llvm.getelementptr %cache[%0] : (!llvm.ptr<1>, i64) -> !llvm.ptr<1>, i8
      %2 = arith.addi %page, %near : i64
      %3 = llvm.getelementptr %cache[%2] : (!llvm.ptr<1>, i64) -> !llvm.ptr<1>, i8
    }
    gpu.return
  }

  // CHECK-LABEL: func @exact(
  // CHECK-NEXT: llvm.{{(intr.)?}}sqrt
  // CHECK-NEXT: arith.divf
  // CHECK-NEXT: math.exp2
  gpu.func @exact(%x: f32, %y: f32) {
    %0 = math.sqrt %x : f32
    %1 = arith.divf %y, %x : f32
    %2 = math.exp2 %x : f32
    gpu.return
  }
}
