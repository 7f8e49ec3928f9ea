// Executes rotate, quantize and dequantize on rows whose results follow from the formulas.
// RUN: cat %s | %{run-main} | FileCheck %s

func.func private @printMemrefF32(tensor<*xf32>)

!four = tensor<2x1x4xf32>
func.func private @print_four(%x: !four) {
  %unranked = tensor.cast %x : !four to tensor<*xf32>
  call @printMemrefF32(%unranked) : (tensor<*xf32>) -> ()
  return
}

func.func private @rotate() {
  %x = arith.constant dense<[[[1.0, 2.0, 3.0, 4.0]], [[0.0, 2.0, 0.0, 0.0]]]> : tensor<2x1x4xbf16>
  // CHECK: [5, -1, -2, 0]
  // CHECK-NEXT: [1, -1, 1, -1]
  %rotated = kvq.rotate %x by(#kvq.hadamard) : tensor<2x1x4xbf16> -> !four
  call @print_four(%rotated) : (!four) -> ()
  // CHECK: [1, 2, 3, 4]
  // CHECK-NEXT: [0, 2, 0, 0]
  %back = kvq.rotate %rotated by(#kvq.hadamard) inverse : !four -> !four
  call @print_four(%back) : (!four) -> ()
  return
}

// The first row has scale 2 and a tie, which goes up. The second saturates.
// CHECK: [-10, -6, 0, 20]
// CHECK-NEXT: [-65504, -65504, -65504, -65504]
!uniform = !kvq.quantized<2x1x4, #kvq.uniform<bits = 4>>
func.func private @uniform() {
  %x = arith.constant dense<[[[-10.0, -7.0, 0.9, 20.0]], [[-1.0e5, -2.0e5, -3.0e5, -7.0e4]]]> : !four
  %codes = kvq.quantize %x : !four -> !uniform
  %decoded = kvq.dequantize %codes : !uniform -> !four
  call @print_four(%decoded) : (!four) -> ()
  return
}

// The first row is 8 times the unit vector (±0.5, ...). At D = 4 the centroids are four times those
// of D = 64, so the nearest is 4 * 0x3df1444a = 0.471224. A zero row stays zero.
!plain = !kvq.quantized<2x1x4, #kvq.codebook<bits = 4, norm = plain>>
!corrected = !kvq.quantized<2x1x4, #kvq.codebook<bits = 4, norm = corrected>>
!folded = !kvq.quantized<2x1x4, #kvq.codebook<bits = 4, norm = folded>>
func.func private @codebook() {
  %x = arith.constant dense<[[[4.0, -4.0, 4.0, 4.0]], [[0.0, 0.0, 0.0, 0.0]]]> : !four
  // CHECK: [3.76979, -3.76979, 3.76979, 3.76979]
  // CHECK-NEXT: [0, 0, 0, 0]
  %0 = kvq.quantize %x : !four -> !plain
  %1 = kvq.dequantize %0 : !plain -> !four
  call @print_four(%1) : (!four) -> ()
  // CHECK: [4, -4, 4, 4]
  // CHECK-NEXT: [0, 0, 0, 0]
  %2 = kvq.quantize %x : !four -> !corrected
  %3 = kvq.dequantize %2 : !corrected -> !four
  call @print_four(%3) : (!four) -> ()
  // The stored norm is f16(4 / 0.471224) = 8.4921875.
  // CHECK: [4.00172, -4.00172, 4.00172, 4.00172]
  // CHECK-NEXT: [0, 0, 0, 0]
  %4 = kvq.quantize %x : !four -> !folded
  %5 = kvq.dequantize %4 : !folded -> !four
  call @print_four(%5) : (!four) -> ()
  return
}

!group = tensor<1x1x32xf32>
!mxfp4 = !kvq.quantized<1x1x32, #kvq.mxfp4>
!halved = !kvq.quantized<1x1x32, #kvq.mxfp4<scale_factor = 0.078 : f32>>
func.func private @mxfp4() {
  %x = arith.constant dense<[[[
      0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 9.0, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5.0, -9.0,
      0.26, 0.76, 1.26, 1.76, 2.6, 3.6, 5.1, 0.0, -0.24, -0.74, -1.24, -1.74, -2.4, -3.4, -4.9, -0.0]]]> : !group
  // 0.156 * 9 is just below sqrt(2), so the scale is 1. Ties go down, and no zero is negative.
  // CHECK: [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -1.5, -2, -3, -4, -6, -6,
  // CHECK-SAME: 0.5, 1, 1.5, 2, 3, 4, 6, 0, 0, -0.5, -1, -1.5, -2, -3, -4, 0]
  %0 = kvq.quantize %x : !group -> !mxfp4
  %1 = kvq.dequantize %0 : !mxfp4 -> !group
  %2 = tensor.cast %1 : !group to tensor<*xf32>
  call @printMemrefF32(%2) : (tensor<*xf32>) -> ()
  // CHECK: [0.25, 0.75, 1, 1.5, 2, 3, 3, 3, -0.25,
  %3 = kvq.quantize %x : !group -> !halved
  %4 = kvq.dequantize %3 : !halved -> !group
  %5 = tensor.cast %4 : !group to tensor<*xf32>
  call @printMemrefF32(%5) : (tensor<*xf32>) -> ()
  return
}

func.func @main() {
  call @rotate() : () -> ()
  call @uniform() : () -> ()
  call @codebook() : () -> ()
  call @mxfp4() : () -> ()
  return
}
