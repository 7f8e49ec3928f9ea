// RUN: kvq-opt %s | kvq-opt --emit-bytecode | kvq-opt --mlir-print-local-scope | FileCheck %s

// CHECK-DAG: own = #kvq.codebook<bits = 2, norm = plain, centroids = [-2.500000e-01, 0.000000e+00, 1.250000e-01, 2.500000e-01]>
// CHECK-DAG: exact = #kvq.codebook<bits = 2, norm = plain, centroids = [-0.211111113, -1.401300e-45, 0.100000009, 1.000000e+00]>
// CHECK-DAG: fp8 = #kvq.float<f8E4M3FN, scale = 5.000000e-01>
// CHECK-DAG: unscaled = #kvq.float<f8E4M3FN>
// CHECK-DAG: qjl = #kvq.qjl<bits = 3, projection = gaussian, seed = 18446744073709551615>
// CHECK-DAG: seeded = #kvq.hadamard<seed = 0>
// CHECK-DAG: supplied = #kvq.orthogonal<matrix = dense<-1.000000e+00> : tensor<1x1xf32>>
// CHECK-DAG: whole = #kvq.format<key = #kvq.float<bf16>, value = #kvq.uniform<bits = 2>, value_rotation = #kvq.orthogonal<seed = 7>, layout = soa>
func.func private @attributes() attributes {
  own = #kvq.codebook<bits = 2, norm = plain, centroids = [-0.25, 0.0, 0.125, 0.25]>,
  exact = #kvq.codebook<bits = 2, norm = plain, centroids = [-0.211111113, -1.0e-45, 0.10000001, 1.0]>,
  fp8 = #kvq.float<f8E4M3FN, scale = 0.5>,
  unscaled = #kvq.float<f8E4M3FN, scale = 1.0>,
  qjl = #kvq.qjl<bits = 3, projection = gaussian, seed = 18446744073709551615>,
  seeded = #kvq.hadamard<seed = 0>,
  supplied = #kvq.orthogonal<matrix = dense<-1.0> : tensor<1x1xf32>>,
  whole = #kvq.format<layout = soa, value_rotation = #kvq.orthogonal<seed = 7>,
                      key = #kvq.float<bf16>, value = #kvq.uniform<bits = 2>>
}
