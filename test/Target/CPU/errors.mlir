// RUN: kvq-opt %s --kvq-bind-cpu-arguments --split-input-file --verify-diagnostics

func.func @other_target() -> tensor<4xi32> {
  // expected-error @+1 {{'rocdl.workitem.id.x' op cannot run on the cpu; expected an op of affine, arith,}}
  %id = rocdl.workitem.id.x : i32
  %ids = tensor.splat %id : tensor<4xi32>
  return %ids : tensor<4xi32>
}

// -----

func.func @entry() {
  return
}
func.func @caller() {
  // expected-error @+1 {{uses the entry 'entry'; expected nothing to call it}}
  call @entry() : () -> ()
  return
}

// -----

// expected-error @+1 {{'gpu.module' op cannot run on the cpu}}
gpu.module @kernels {}
