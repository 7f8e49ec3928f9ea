// RUN: kvq-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{expected a bit such as r0, c3 or _, but got x0}}
#l = #kvq_tile.layout<registers = [x0], lanes = []>

// -----

// expected-error @+1 {{expected every register bit to name a row or column bit}}
#l = #kvq_tile.layout<registers = [_], lanes = []>

// -----

// expected-error @+1 {{expected r0 exactly once, but got it 2 times}}
#l = #kvq_tile.layout<registers = [r0], lanes = [r0]>

// -----

// expected-error @+1 {{expected c0 exactly once, but got it 0 times}}
#l = #kvq_tile.layout<registers = [c1], lanes = []>

// -----

// expected-error @+1 {{lane bits, but got 0 and 7}}
#l = #kvq_tile.layout<registers = [], lanes = [_, _, _, _, _, _, _]>

// -----

// expected-error @+1 {{expected the layout's shape [2, 2], but got [4, 1]}}
!t = tensor<4x1xf32, #kvq_tile.layout<registers = [r0], lanes = [c0]>>

// -----

func.func @odd_extent() {
  // expected-error @+1 {{must be tile of}}
  %0 = kvq_tile.iota 0 : tensor<12x1xi32>
  return
}

// -----

func.func @no_division(%p: !llvm.ptr<1>, %n: i32) {
  // expected-error @+1 {{expected exactly one of `workers` and `splits`}}
  kvq_tile.for_each_split of %n lengths %p[%n] up to %n attributes {step = 16} {
  ^bb0(%0: i32, %1: i32, %2: i32, %3: i32):
  }
  return
}

// -----

func.func @part_arguments(%p: !llvm.ptr<1>, %n: i32) {
  // expected-error @+1 {{expected four i32 block arguments}}
  kvq_tile.for_each_split of %n lengths %p[%n] up to %n attributes {step = 16, splits = 1} {
  ^bb0(%0: i32):
  }
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!rows_i64 = tensor<16x1xi64, #rows>
!a_f32 = tensor<16x16xf32, #a>
func.func @bands(%p: !llvm.ptr<1>, %at: i64, %rows: !rows_i64) {
  // expected-error @+1 {{expected the number of bases to divide 16 rows, but got 3}}
  %0 = kvq_tile.load %p[%at, %at, %at] + %rows align 4 : !rows_i64 to !a_f32
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
!rows_i64 = tensor<16x1xi64, #rows>
!b_f32 = tensor<16x16xf32, #b>
func.func @offsets_in_other_lanes(%p: !llvm.ptr<1>, %at: i64, %rows: !rows_i64) {
  // expected-error @+1 {{expected the offsets to have}}
  %0 = kvq_tile.load %p[%at] + %rows align 4 : !rows_i64 to !b_f32
  return
}

// -----

#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
!a_f32 = tensor<16x16xf32, #a>
!rows_i64 = tensor<16x1xi64, #rows>
!a_i1 = tensor<16x16xi1, #a>
func.func @mask(%p: !llvm.ptr<1>, %x: !a_f32, %rows: !rows_i64, %mask: !a_i1) {
  // expected-error @+1 {{expected the mask to have}}
  kvq_tile.store %x, %p + %rows if %mask align 4 : !a_f32, !rows_i64, !a_i1
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
!rows_i32 = tensor<16x1xi32, #rows>
func.func @scalar(%x: !rows_i32) {
  // expected-error @+1 {{expected the source to have}}
  %0 = kvq_tile.scalar %x : !rows_i32
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
!rows_i32 = tensor<16x1xi32, #rows>
func.func @prefix_sum(%x: !rows_i32) {
  // expected-error @+1 {{expected the source to have}}
  %0 = kvq_tile.prefix_sum %x : !rows_i32
  return
}

// -----

#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!a_f32 = tensor<16x16xf32, #a>
func.func @transpose_moves_data(%x: !a_f32) {
  // expected-error @+1 {{expected the result to have}}
  %0 = kvq_tile.transpose %x : !a_f32 to !a_f32
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
!rows_f32 = tensor<16x1xf32, #rows>
!b_f32 = tensor<16x16xf32, #b>
func.func @broadcast_leaves_lane(%x: !rows_f32) {
  // expected-error @+1 {{expected the source to have}}
  %0 = kvq_tile.broadcast %x : !rows_f32 to !b_f32
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!rows_f32 = tensor<16x1xf32, #rows>
!a_f32 = tensor<16x16xf32, #a>
func.func @reduce_grows(%x: !rows_f32) {
  // expected-error @+1 {{expected the result to be at most 16x1}}
  %0 = kvq_tile.reduce sum %x : !rows_f32 to !a_f32
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
#columns = #kvq_tile.layout<registers = [], lanes = [c0, c1, c2, c3, _, _]>
!rows_f32 = tensor<16x1xf32, #rows>
!columns_f32 = tensor<1x16xf32, #columns>
func.func @convert_reshapes(%x: !rows_f32) {
  // expected-error @+1 {{expected the shape of}}
  %0 = kvq_tile.convert_layout %x from !rows_f32 to !columns_f32
  return
}

// -----

#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!a_f32 = tensor<16x16xf32, #a>
!a_i32 = tensor<16x16xi32, #a>
func.func @thresholds(%x: !a_f32) {
  // expected-error @+1 {{expected ascending thresholds}}
  %0 = kvq_tile.bucketize %x {thresholds = array<f32: 1.0, 0.0>} : !a_f32 to !a_i32
  return
}

// -----

#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!a_i32 = tensor<16x16xi32, #a>
!a_f32 = tensor<16x16xf32, #a>
func.func @empty_table(%x: !a_i32) {
  // expected-error @+1 {{expected 1 to 64 entries, but got 0}}
  %0 = kvq_tile.lookup %x {table = array<f32>} : !a_i32 to !a_f32
  return
}

// -----

#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
#bytes = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
!b_i32 = tensor<16x16xi32, #b>
!bytes_i8 = tensor<16x8xi8, #bytes>
func.func @byte_in_two_lanes(%x: !b_i32) {
  // expected-error @+1 {{expected a lane to hold 2 codes of a packet}}
  %0 = kvq_tile.pack %x : !b_i32 to !bytes_i8
  return
}

// -----

#bytes = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!bytes_i8 = tensor<16x8xi8, #bytes>
!a_f16 = tensor<16x16xf16, #a>
func.func @not_a_decoder(%x: !bytes_i8) {
  // expected-error @+1 {{expected a decoder to 'f16', but got scaled_mfma}}
  %0 = kvq_tile.decode scaled_mfma %x
      {levels = array<f32: 0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.>}
      from !bytes_i8 to !a_f16
  return
}

// -----

#bytes = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!bytes_i8 = tensor<16x8xi8, #bytes>
!a_f16 = tensor<16x16xf16, #a>
func.func @needless_table(%x: !bytes_i8, %table: !kvq_tile.lds<256x32xi32>) {
  // expected-error @+1 {{expected a table only with pair_lut}}
  %0 = kvq_tile.decode byte_permute %x table %table : !kvq_tile.lds<256x32xi32>
      {levels = array<f32: 0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.>}
      from !bytes_i8 to !a_f16
  return
}

// -----

#bytes = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
!bytes_i8 = tensor<16x8xi8, #bytes>
!a_f16 = tensor<16x16xf16, #a>
func.func @masks_pair_rows(%x: !bytes_i8) {
  // expected-error @+1 {{to pair two codes in a register}}
  %0 = kvq_tile.decode bit_arithmetic %x
      {levels = array<f32: 0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.>}
      from !bytes_i8 to !a_f16
  return
}

// -----

#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
!rows_f32 = tensor<16x1xf32, #rows>
!rows_i8 = tensor<16x1xi8, #rows>
func.func @short_split(%x: !rows_f32) {
  // expected-error @+1 {{expected at least 4 elements in a lane, but got 1}}
  %0 = kvq_tile.split_fp8 %x : !rows_f32 to !rows_i8
  return
}

// -----

#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
!a_f16 = tensor<16x16xf16, #a>
!b_f16 = tensor<16x16xf16, #b>
!b_f32 = tensor<16x16xf32, #b>
func.func @unknown_instruction(%a: !a_f16, %b: !b_f16, %c: !b_f32) {
  // expected-error @+1 {{expected an f16 matrix instruction, but got 'wmma'}}
  %0 = kvq_tile.matmul "wmma" %a * %b + %c : !a_f16, !b_f16, !b_f32
  return
}

// -----

#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
!b_f16 = tensor<16x16xf16, #b>
!b_f32 = tensor<16x16xf32, #b>
func.func @operand_layout(%b: !b_f16, %c: !b_f32) {
  // expected-error @+1 {{expected layouts that mfma_16x16x16_f16 can multiply}}
  %0 = kvq_tile.matmul "mfma_16x16x16_f16" %b * %b + %c : !b_f16, !b_f16, !b_f32
  return
}

// -----

#a = #kvq_tile.layout<registers = [c0, c1], lanes = [r0, r1, r2, r3, c2, c3]>
#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
!a_f16 = tensor<16x16xf16, #a>
!b_f16 = tensor<16x16xf16, #b>
!b_f32 = tensor<16x16xf32, #b>
func.func @too_shallow(%a: !a_f16, %b: !b_f16, %c: !b_f32) {
  // expected-error @+1 {{expected layouts that mfma_16x16x32_f16 can multiply}}
  %0 = kvq_tile.matmul "mfma_16x16x32_f16" %a * %b + %c : !a_f16, !b_f16, !b_f32
  return
}

// -----

#bytes = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
!bytes_i8 = tensor<16x8xi8, #bytes>
!rows_f32 = tensor<16x1xf32, #rows>
!b_i8 = tensor<16x16xi8, #b>
!b_f32 = tensor<16x16xf32, #b>
func.func @unscaled_instruction(%a: !bytes_i8, %s: !rows_f32, %b: !b_i8) {
  // expected-error @+1 {{expected a scaled matrix instruction}}
  %0 = kvq_tile.scaled_matmul "mfma_16x16x16_f16" %a scales %s * (%b) scales %s
      : (!bytes_i8, !rows_f32, !b_i8, !rows_f32) -> !b_f32
  return
}

// -----

#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
!b_f16 = tensor<16x16xf16, #b>
!rows_f32 = tensor<16x1xf32, #rows>
func.func @norm_of_right_operand(%x: !b_f16) {
  // expected-error @+1 {{expected the left operand of the f16 instruction}}
  %0 = kvq_tile.squared_norm %x {instruction = "mfma_16x16x16_f16"} : !b_f16 to !rows_f32
  return
}

// -----

#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
!b_f32 = tensor<16x16xf32, #b>
func.func @sums(%x: !b_f32) {
  // expected-error @+1 {{expected the sums to have}}
  %0 = kvq_tile.accumulate %x + %x * %x : !b_f32, !b_f32
  return
}

// -----

#b = #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
!b_f32 = tensor<16x16xf32, #b>
!rows_f32 = tensor<16x1xf32, #rows>
func.func @shift(%x: !b_f32, %shift: !rows_f32) {
  // expected-error @+1 {{expected the shift to have}}
  %0:3 = kvq_tile.softmax_step %x shift %shift rescale(%x) : !b_f32, !rows_f32, (!b_f32)
  return
}

// -----

func.func @wide_step(%p: !llvm.ptr<1>, %n: i32) {
  // expected-error @+1 {{expected attributes of at most 2147483647, but got 4294967312}}
  kvq_tile.for_each_split of %n lengths %p[%n] up to %n attributes {step = 4294967312, splits = 1} {
  ^bb0(%sequence: i32, %length: i32, %begin: i32, %end: i32):
  }
  return
}

// -----

func.func @no_constants() {
  // expected-error @+1 {{expected a list of one or more floats, but got 'tensor<0xf32>'}}
  %0 = kvq_tile.constants dense<> : tensor<0xf32>
  return
}

// -----

#two_lanes = #kvq_tile.layout<registers = [], lanes = [c0]>
!floats = tensor<1x2xf32, #two_lanes>
!codes = tensor<1x2xi32, #two_lanes>
func.func @a_threshold_in_every_lane(%x: !floats) {
  // expected-error @+1 {{expected 1 to 1 entries, but got 2}}
  %0 = kvq_tile.bucketize %x {thresholds = array<f32: 0.0, 1.0>} : !floats to !codes
  return
}

// -----

!bytes = tensor<1x1xi8, #kvq_tile.layout<registers = [], lanes = [_]>>
!halves = tensor<1x4xf16, #kvq_tile.layout<registers = [c0, c1], lanes = [_]>>
func.func @other_levels(%x: !bytes) {
  %room_table = kvq_tile.lds_alloc : !kvq_tile.lds<16x32xi32>
  %table = kvq_tile.pair_table [0., 1., 2., 3.]
      in %room_table : !kvq_tile.lds<16x32xi32>
  // expected-error @+1 {{expected the levels that pair_lut gives}}
  %0 = kvq_tile.decode pair_lut %x table %table : !kvq_tile.lds<16x32xi32>
      {levels = array<f32: 0., 1., 2., 4.>}
      from !bytes to !halves
  return
}

// -----

// Lanes with copies of k would add their products twice.
!lhs = tensor<16x16xf16, #kvq_tile.layout<registers = [c0, c1, c3], lanes = [r0, r1, r2, r3, c2, _]>>
!rhs = tensor<16x16xf16, #kvq_tile.layout<registers = [r0, r1, r3], lanes = [c0, c1, c2, c3, r2, _]>>
!sum = tensor<16x16xf32, #kvq_tile.layout<registers = [r0, r1], lanes = [c0, c1, c2, c3, r2, r3]>>
func.func @copied_depth(%a: !lhs, %b: !rhs, %c: !sum) {
  // expected-error @+1 {{expected layouts that mfma_16x16x16_f16 can multiply}}
  %0 = kvq_tile.matmul "mfma_16x16x16_f16" %a * %b + %c : !lhs, !rhs, !sum
  return
}

// -----

!lhs = tensor<8x16xf16, #kvq_tile.layout<registers = [c0, c3], lanes = [c1, c2, r0, r1, r2]>>
!rhs = tensor<16x16xf16, #kvq_tile.layout<registers = [r0, r3, c3], lanes = [r1, r2, c0, c1, c2]>>
!sum = tensor<8x16xf32, #kvq_tile.layout<registers = [c0, c3], lanes = [c1, c2, r0, r1, r2]>>
func.func @too_few_rows(%a: !lhs, %b: !rhs, %c: !sum) {
  // expected-error @+1 {{expected layouts that mma_16x8x16_f16 can multiply}}
  %0 = kvq_tile.matmul "mma_16x8x16_f16" %a * %b + %c : !lhs, !rhs, !sum
  return
}

// -----

#pairs = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
func.func @half_a_word(%codes: tensor<16x8xi8, #pairs>, %mask: tensor<16x1xi1, #rows>) {
  // expected-error @+1 {{expected a lane to hold 4 neighbouring bytes of a row}}
  %0 = kvq_tile.keep_rows %codes if %mask : tensor<16x8xi8, #pairs>, tensor<16x1xi1, #rows>
  return
}

// -----

#pairs = #kvq_tile.layout<registers = [c0], lanes = [r0, r1, r2, r3, c1, c2]>
#rows = #kvq_tile.layout<registers = [], lanes = [r0, r1, r2, r3, _, _]>
func.func @codes_of_another_width(%codes: tensor<16x8xi16, #pairs>) {
  // expected-error @+1 {{expected codes as wide as 'f8E4M3FN'}}
  %0 = kvq_tile.non_finite %codes {code_type = f8E4M3FN}
      : tensor<16x8xi16, #pairs> to tensor<16x1xi32, #rows>
  return
}
