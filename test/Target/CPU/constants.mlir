// RUN: kvq-opt %s --kvq-bufferize-for-cpu | FileCheck %s

// The globals' names follow the order of the functions.
// CHECK: @__constant_1xi32_3 : memref<1xi32> = dense<5>
// CHECK: @__constant_1xi32_2 : memref<1xi32> = dense<4>
// CHECK: @__constant_1xi32_1 : memref<1xi32> = dense<3>
// CHECK: @__constant_1xi32_0 : memref<1xi32> = dense<2>
// CHECK: @__constant_1xi32 : memref<1xi32> = dense<1>

func.func @one() -> tensor<1xi32> {
  %0 = arith.constant dense<1> : tensor<1xi32>
  return %0 : tensor<1xi32>
}

func.func @two() -> tensor<1xi32> {
  %0 = arith.constant dense<2> : tensor<1xi32>
  return %0 : tensor<1xi32>
}

func.func @three() -> tensor<1xi32> {
  %0 = arith.constant dense<3> : tensor<1xi32>
  return %0 : tensor<1xi32>
}

func.func @four() -> tensor<1xi32> {
  %0 = arith.constant dense<4> : tensor<1xi32>
  return %0 : tensor<1xi32>
}

func.func @five() -> tensor<1xi32> {
  %0 = arith.constant dense<5> : tensor<1xi32>
  return %0 : tensor<1xi32>
}
