// RUN: kvq-opt %s --convert-kvq-to-iree-dispatch=chip=cpu | FileCheck %s

// CHECK-LABEL: func @cast_of_nothing(
// CHECK: %[[ROWS:.+]] = builtin.unrealized_conversion_cast to tensor<2x1x16xf32>
// CHECK: "flow.dispatch"({{.*}}%[[ROWS]],
func.func @cast_of_nothing() -> tensor<2x1x16xf32> {
  %rows = builtin.unrealized_conversion_cast to tensor<2x1x16xf32>
  %rotated = kvq.rotate %rows by(#kvq.hadamard) : tensor<2x1x16xf32> -> tensor<2x1x16xf32>
  return %rotated : tensor<2x1x16xf32>
}
