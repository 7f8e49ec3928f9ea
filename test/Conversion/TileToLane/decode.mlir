// RUN: kvq-opt %s --kvq-allocate-lds --kvq-insert-barriers --kvq-distribute-to-lanes | FileCheck %s

#bytes = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
#halves = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
#two_rows = #kvq_tile.layout<registers = [r0], lanes = [c0, c1, c2, r1, r2, r3]>
#paired_rows = #kvq_tile.layout<registers = [r0, c0], lanes = [c1, c2, c3, r1, r2, r3]>
!bytes = tensor<16x8xi8, #bytes>
!halves = tensor<16x16xf16, #halves>
!scales = tensor<16x1xf32, #rows>
#e2m1 = array<f32: 0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.>
#ramp = array<f32: 0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.>
// Each code times 2^-24.
#subnormals = array<f32: 0., 0x33800000, 0x34000000, 0x34400000, 0x34800000, 0x34A00000, 0x34C00000,
    0x34E00000, 0x35000000, 0x35100000, 0x35200000, 0x35300000,
    0x35400000, 0x35500000, 0x35600000, 0x35700000>
// Each E2M1 times 2^-14.
#shifted = array<f32: 0., 0x38000000, 0x38800000, 0x38C00000, 0x39000000, 0x39400000, 0x39800000, 0x39C00000,
    -0., 0xB8000000, 0xB8800000, 0xB8C00000, 0xB9000000, 0xB9400000, 0xB9800000, 0xB9C00000>

gpu.module @kernels attributes {kvq_tile.chip = "gfx950"} {
  // CHECK-LABEL: func @hardware_conversion(
  // CHECK: kvq_lane.from_fp4 %{{.+}}[0]
  // CHECK: kvq_lane.from_fp4 %{{.+}}[1]
  // CHECK-NOT: {{from_fp4|arith.mulf}}
  // CHECK: gpu.return
  gpu.func @hardware_conversion(%byte: i8, %scale: f32) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %codes = tensor.splat %byte : !bytes
    %scales = tensor.splat %scale : !scales
    %x = kvq_tile.decode hardware_conversion %codes scales %scales : !scales {levels = #e2m1}
        from !bytes to !halves
    gpu.return
  }

  // After the barrier, a byte costs one address and one read.
  // CHECK: llvm.mlir.global internal @pair_lut_lds0() {addr_space = 3 {{.*}} !llvm.array<32768 x i8>
  // CHECK-LABEL: func @pair_lut(
  // CHECK: llvm.store {{.*}} !llvm.ptr<3>
  // CHECK: gpu.barrier
  // CHECK: kvq_lane.byte_dot
  // CHECK: llvm.load {{.*}} !llvm.ptr<3> -> vector<1xi32>
  // CHECK: kvq_lane.byte_dot
  // CHECK: llvm.load {{.*}} !llvm.ptr<3> -> vector<1xi32>
  // CHECK-NOT: {{llvm.load|permute_bytes|arith.mulf}}
  // CHECK: gpu.return
  gpu.func @pair_lut(%byte: i8) attributes {known_block_size = array<i32: 1024, 1, 1>} {
    %room_table = kvq_tile.lds_alloc : !kvq_tile.lds<256x32xi32>
    %table = kvq_tile.pair_table [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.]
        in %room_table : !kvq_tile.lds<256x32xi32>
    %codes = tensor.splat %byte : !bytes
    %x = kvq_tile.decode pair_lut %codes table %table : !kvq_tile.lds<256x32xi32> {levels = #ramp} from !bytes to !halves
    gpu.return
  }

  // 0x3E3C3800 holds the high bytes of 0, 0.5, 1 and 1.5 as f16.
  // CHECK-LABEL: func @byte_permute(
  // CHECK-NOT: llvm.
  // CHECK: %[[LEVELS:.+]] = arith.constant [[#0x3E3C3800]] : i32
  // CHECK: kvq_lane.permute_bytes %[[LEVELS]],
  // CHECK-COUNT-2: arith.mulf {{.*}} : vector<2xf16>
  // CHECK-NOT: llvm.
  // CHECK: gpu.return
  gpu.func @byte_permute(%byte: i8, %scale: f32) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %codes = tensor.splat %byte : !bytes
    %scales = tensor.splat %scale : !scales
    %x = kvq_tile.decode byte_permute %codes scales %scales : !scales {levels = #e2m1}
        from !bytes to !halves
    gpu.return
  }

  // CHECK-LABEL: func @bit_arithmetic(
  // CHECK: %[[EVEN:.+]] = arith.constant [[#0x000F000F]] : i32
  // CHECK-NEXT: arith.andi %{{.+}}, %[[EVEN]]
  // CHECK: %[[ODD:.+]] = arith.constant [[#0x00F000F0]] : i32
  // CHECK-NEXT: arith.andi %{{.+}}, %[[ODD]]
  // CHECK-NOT: f16
  gpu.func @bit_arithmetic(%byte: i8) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %codes = tensor.splat %byte : tensor<16x8xi8, #two_rows>
    %x = kvq_tile.decode bit_arithmetic %codes {levels = #subnormals, period = 2}
        from tensor<16x8xi8, #two_rows> to tensor<16x16xf16, #paired_rows>
    gpu.return
  }

  // Both pairs take their bytes from one permutation. The mask leaves each f16's sign and three bits.
  // CHECK-LABEL: func @fp4_shift(
  // CHECK: kvq_lane.permute_bytes
  // CHECK-COUNT-2: arith.constant -[[#0x100000000 - 0x8E008E00]] : i32
  // CHECK-NOT: {{llvm.load|f16}}
  gpu.func @fp4_shift(%byte: i8) attributes {known_block_size = array<i32: 64, 1, 1>} {
    %codes = tensor.splat %byte : tensor<16x8xi8, #two_rows>
    %x = kvq_tile.decode fp4_shift %codes {levels = #shifted}
        from tensor<16x8xi8, #two_rows> to tensor<16x16xf16, #paired_rows>
    gpu.return
  }
}
