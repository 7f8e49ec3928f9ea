// RUN: kvq-opt %s --kvq-fuse-rotation | FileCheck %s
// RUN: not kvq-opt %s --convert-kvq-to-linalg 2>&1 | FileCheck %s --check-prefix=LINALG
// LINALG: error: 'kvq.rotate' op expected to be in a function, but is in builtin.module

// In a module's body, ops may use each other's results.

!cache = !kvq.cache<#kvq.format<preset = "f16", layout = aos>,
                    block_size = 16, kv_heads = 1, head_dim = 16>
!bytes = tensor<?x16x1x64xi8>
!rows = tensor<2x1x16xf32>

// CHECK-COUNT-2: kvq.rotate
%x = kvq.rotate %y by(#kvq.hadamard) : !rows -> !rows
%y = kvq.rotate %x by(#kvq.hadamard) inverse : !rows -> !rows

// CHECK: kvq.view_as_bytes
// CHECK: kvq.view_as_cache
%bytes = kvq.view_as_bytes %cache : !cache -> !bytes
%cache = kvq.view_as_cache %bytes : !bytes -> !cache

func.func private @use(!rows, !bytes)
func.call @use(%x, %bytes) : (!rows, !bytes) -> ()
