// RUN: kvq-opt %s --kvq-outline-cpu-kernels -o %t
// RUN: FileCheck %s --check-prefix=WORKGROUP < %t
// DEFINE: %{lower} = kvq-opt --kvq-bind-cpu-arguments --convert-kvq-to-vector=vectors
// RUN: %{lower}=avx512 %t | FileCheck %s --check-prefixes=CHECK,AVX512 --implicit-check-not=kvq_wg
// RUN: %{lower}=avx2 %t | FileCheck %s --check-prefixes=CHECK,AVX2
// RUN: %{lower}=neon %t | FileCheck %s --check-prefixes=CHECK,NEON

// The workgroup level compiles to the bundle that its program does.
// DEFINE: %{compile} = kvq-compile --chip cpu --pipeline-options vectors=neon
// RUN: %{compile} %s -o %t.direct && %{compile} %t -o %t.staged
// RUN: diff -r %t.direct %t.staged

// With AMX, only many queries go to its tiles.
// RUN: %{lower}=amx %t | FileCheck %s --check-prefixes=CHECK,AVX512 --implicit-check-not=tdpbf16ps
// RUN: sed 's/?x6x64/?x64x64/' %s | kvq-opt --kvq-outline-cpu-kernels=tiles | %{lower}=amx \
// RUN:   | FileCheck %s --check-prefix=AMX
// AMX: llvm.x86.ldtilecfg
// AMX-COUNT-16: llvm.x86.tdpbf16ps
// AMX: llvm.x86.tilerelease

// RUN: not kvq-opt %t --convert-kvq-to-vector=vectors=avx2 2>&1 | FileCheck %s --check-prefix=UNBOUND
// UNBOUND: expected --kvq-bind-cpu-arguments to have run
// RUN: not %{lower}=sse %t 2>&1 | FileCheck %s --check-prefix=UNKNOWN
// UNKNOWN: expected vectors to be one of amx, avx512, avx2, neon, none, but got 'sse'
// RUN: not kvq-opt %t --kvq-to-rocdl=chip=gfx950 2>&1 | FileCheck %s --check-prefix=GPU
// GPU: expected the program's chip cpu, but got gfx950
// RUN: sed 's/constant 32 : i32/constant 64 : i32/' %t | not %{lower}=avx2 2>&1 \
// RUN:   | FileCheck %s --check-prefix=EDITED
// EDITED: has no vector code here; expected one softmax, in one loop over all steps

// WORKGROUP: #kvq_tile.schedule<wave_queries = 128, step_tokens = 32, waves = 1, splits = 16>
// WORKGROUP: kvq_wg.kernel @kvq_attend_decode
// WORKGROUP: kvq_wg.scores {{.*}} -> tensor<32x4xf32>
// WORKGROUP: kvq_wg.kernel @kvq_attend_merge

// The driver asks the host for threads.
// CHECK: llvm.mlir.addressof @kvq_parallel_for
// CHECK-LABEL: llvm.func internal @kvq_attend_decode.task

// A key's levels come from a table in registers.
// AVX512: llvm.call_intrinsic "llvm.x86.avx512.permvar.sf.512"{{.*}} -> vector<16xf32>
// AVX2: llvm.call_intrinsic "llvm.x86.avx2.permps"{{.*}} -> vector<8xf32>
// NEON: llvm.call_intrinsic "llvm.aarch64.neon.tbl4"{{.*}} -> vector<16xi8>
// CHECK: llvm.store {{.*}} : vector<64xf32>, !llvm.ptr
// CHECK-LABEL: llvm.func internal @kvq_attend_merge.task

!cache = !kvq.cache<#kvq.format<preset = "turboquant_4bit_nc", layout = soa>,
                    block_size = 16, kv_heads = 2, head_dim = 64>
!rows = tensor<?x6x64xbf16>

func.func @attend(%query: !rows, %cache: !cache, %table: tensor<?x?xi32>,
                  %lens: tensor<?xi32>) -> !rows {
  %output = kvq.paged_attention %query, %cache[%table, %lens] rotate_query
      : (!rows, !cache, tensor<?x?xi32>, tensor<?xi32>) -> !rows
  return %output : !rows
}
