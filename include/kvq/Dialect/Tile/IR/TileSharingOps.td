// Decoded steps that workgroups share through global memory.

#ifndef KVQ_DIALECT_TILE_IR_TILESHARINGOPS_TD
#define KVQ_DIALECT_TILE_IR_TILESHARINGOPS_TD

include "kvq/Dialect/Tile/IR/TileLdsOps.td"

def Tile_SharedStepsOp : Tile_Op<"shared_steps", [MemoryEffects<[MemWrite]>]> {
  let summary = "Says that other workgroups stage the same steps as the loop that follows";
  let description = [{
    That holds for the steps within the first `tokens` tokens. All those workgroups
    give the same operands. At `images` they have `bytes` bytes to keep such steps
    in, and at `counters` five i32 that were zero at the kernel's start.
  }];
  let arguments = (ins I32:$tokens, GlobalPointer:$pointer, I64:$images, I64:$bytes,
                       I64:$counters);
  let assemblyFormat = [{
    `below` $tokens `in` $pointer `[` $images `]` `bytes` $bytes `counters` $counters attr-dict
  }];
}

def Tile_SaveImageOp : Tile_Op<"save_image"> {
  let summary = "Writes a tile to global memory, as `lds_store` would to a `buffer`";
  let arguments = (ins MemoryTile:$value, Arg<GlobalPointer, "", [MemWrite]>:$pointer,
                       I64:$offset, TypeAttrOf<Tile_LdsType>:$buffer);
  let assemblyFormat = [{
    $value `,` $pointer `[` $offset `]` `as` $buffer attr-dict `:` type($value)
  }];
  let hasVerifier = 1;
}

def Tile_RestoreImageOp : Tile_Op<"restore_image"> {
  let summary = "Starts to fill a buffer of the ring's stage with what `save_image` wrote";
  let description = "The stage is full only when those bytes have arrived.";
  let arguments = (ins Arg<GlobalPointer, "", [MemRead]>:$pointer, I64:$offset,
                       Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$buffer,
                       Arg<Tile_LdsType, "", [MemWrite<Lds>]>:$ring);
  let assemblyFormat = [{
    $pointer `[` $offset `]` `to` $buffer `of` $ring attr-dict
    `:` qualified(type($buffer)) `,` qualified(type($ring))
  }];
  let hasVerifier = 1;
}

class Tile_CounterOp<string mnemonic, dag more = (ins)> : Tile_Op<mnemonic> {
  let arguments = !con(
      (ins Arg<GlobalPointer, "", [MemRead, MemWrite]>:$pointer, I64:$offset), more);
  let assemblyFormat = "$pointer `[` $offset `]` attr-dict";
}

def Tile_ClaimOp : Tile_CounterOp<"claim"> {
  let summary = "Adds one to the wave's own counter, and gives what it was";
  let description = "The four waves of a group each have one, from `offset` on.";
  let results = (outs I32:$result);
}

def Tile_SignalOp : Tile_CounterOp<"signal"> {
  let summary = "Adds one to a counter, once all can see the images that the wave has saved";
}

def Tile_AwaitSignalsOp : Tile_CounterOp<"await_signals", (ins I32:$count)> {
  let summary = "Waits until `signal` has brought a counter to `count`";
  let assemblyFormat = "$count `at` $pointer `[` $offset `]` attr-dict";
}

#endif // KVQ_DIALECT_TILE_IR_TILESHARINGOPS_TD
