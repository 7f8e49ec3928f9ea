#ifndef KVQ_DIALECT_LANE_IR_LANEOPS_TD
#define KVQ_DIALECT_LANE_IR_LANEOPS_TD

include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Lane_Dialect : Dialect {
  let name = "kvq_lane";
  let cppNamespace = "::mlir::kvq::lane";
  let summary = "Internal: per-lane instructions that upstream has no neutral op for";
  let description = [{
    This dialect is internal and may change in any release.

    Elements narrower than 32 bits travel packed in `i32` words, low bits first.
    An address in LDS is an `i32`.
  }];
}

class Lane_Op<string mnemonic, list<Trait> traits = []>
    : Op<Lane_Dialect, mnemonic, traits> {
  let assemblyFormat = "operands attr-dict";
}

// Every lane of the wave must reach these, so they may not be speculated.
class Lane_WaveOp<string mnemonic, list<Trait> traits = []>
    : Lane_Op<mnemonic, !listconcat([NoMemoryEffect], traits)>;

def Words : FixedVectorOfRankAndType<[1], [I32]>;
class Floats<int length> : Type<
    And<[FixedVectorOfRankAndType<[1], [F32]>.predicate,
         IsVectorOfLengthPred<[length]>]>,
    "vector<" # length # "xf32>", "::mlir::VectorType">;
def FloatPair : Floats<2>,
    BuildableType<"::mlir::VectorType::get(2, $_builder.getF32Type())">;
class IndexBelow<int limit>
    : ConfinedAttr<I32Attr, [IntNonNegative, IntMaxValue<!sub(limit, 1)>]>;

def Lane_MmaOp : Lane_WaveOp<"mma", [AllTypesMatch<["addend", "result"]>]> {
  let summary = "One matrix instruction of the target table";
  let description = [{
    The low bytes of `scales` are the lane's E8M0 scales for `lhs` and `rhs`.
    `bfloat` takes the bf16 twin of an f16 instruction.
  }];
  let arguments = (ins StrAttr:$instruction, Words:$lhs, Words:$rhs,
                       FixedVectorOfRankAndType<[1], [F32]>:$addend,
                       Variadic<I32>:$scales, UnitAttr:$bfloat);
  let results = (outs FixedVectorOfRankAndType<[1], [F32]>:$result);
  let assemblyFormat = [{
    $instruction $lhs `*` $rhs `+` $addend (`scales` $scales^)? attr-dict
    `:` type($lhs) `,` type($rhs) `,` type($addend)
  }];
  let hasVerifier = 1;
}

def Lane_LdsMmaOp : Lane_Op<"lds_mma"> {
  let summary = "A product by a group of waves, whose left operand is in LDS";
  let description = [{
    It takes an instruction for each of `lhs_offsets`, which are bytes from the
    address `lhs`. The right operand is an address with `rhs_offsets`, or words.
    Those may be several operands, one after the other, each with its own sums.
    Without `addend`, the sums start at zero. Those of i32 are of signed bytes.

    The left one has neighbours along k together, or along m if it is
    `transposed`. It is swizzled, or in `blocks` of 8 by 8 that follow each other
    along k. `stride` has the bytes from one run or block to the next along m.
  }];
  let arguments = (ins I32:$lhs, AnyTypeOf<[I32, Words]>:$rhs,
                       Optional<FixedVectorOfRankAndType<[1], [F32]>>:$addend,
                       DenseI32ArrayAttr:$lhs_offsets, DenseI32ArrayAttr:$rhs_offsets,
                       DefaultValuedOptionalAttr<IndexBelow<262144>, "16">:$stride,
                       UnitAttr:$transposed, UnitAttr:$blocks, UnitAttr:$bfloat);
  let extraClassDeclaration = [{
    /// Of the right operand, for one instruction.
    static constexpr int64_t wordsPerInstruction = 4;
    /// The right operands.
    int64_t countProducts();
  }];
  let results = (outs FixedVectorOfRankAndType<[1], [F32, I32]>:$result);
  let assemblyFormat = [{
    $lhs `*` $rhs (`+` $addend^)? attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Lane_AnyOp : Lane_WaveOp<"any"> {
  let summary = "Whether the condition holds in some lane";
  let arguments = (ins I1:$condition);
  let results = (outs I1:$result);
}

def Lane_UniformOp : Lane_WaveOp<"uniform"> {
  let summary = "Tells the back end that every lane has the same value";
  let arguments = (ins I32:$source);
  let results = (outs I32:$result);
}

def Lane_TotalOp : Lane_WaveOp<"total"> {
  let summary = "The sum of all lanes' integers";
  let arguments = (ins I32:$source);
  let results = (outs I32:$result);
}

def Lane_ExchangeOp : Lane_WaveOp<"exchange"> {
  let summary = "The word of the lane whose id is this one's xor `mask`";
  let arguments = (ins I32:$source, IndexBelow<64>:$mask);
  let results = (outs I32:$result);
  let assemblyFormat = "$source `xor` $mask attr-dict";
}

def Lane_FetchOp : Lane_WaveOp<"fetch"> {
  let summary = "The word of another lane";
  let arguments = (ins I32:$source, I32:$lane);
  let results = (outs I32:$result);
  let assemblyFormat = "$source `from` $lane attr-dict";
}

def Lane_TransposeOp : Lane_WaveOp<"transpose"> {
  let summary = "The lane transposition of the target table";
  let arguments = (ins I32:$source);
  let results = (outs I32:$result);
}

def Lane_LoadTransposedOp : Lane_Op<"load_transposed"> {
  let summary = "The transposing load from LDS of the target table";
  let description = [{
    With `nibbles`, each 16 lanes address a square of 16 by 16, and transpose it.
  }];
  let arguments = (ins I32:$address, UnitAttr:$nibbles);
  let results = (outs Words:$result);
  let assemblyFormat = "$address attr-dict `:` type($result)";
}

def Lane_SyncOp : Lane_Op<"sync"> {
  let summary = "Orders the LDS accesses of the wave's lanes";
  let assemblyFormat = "attr-dict";
}

def Lane_PinOp : Lane_Op<"pin"> {
  let summary = "Gives `source`, which must be computed by here";
  let arguments = (ins I32:$source);
  let results = (outs I32:$result);
}

def Lane_WarmOp : Lane_Op<"warm"> {
  let summary = "Asks the L2 cache for `bytes` bytes from a global address";
  let arguments = (ins I64:$address, I32:$bytes);
}

def Lane_CopyOp : Lane_Op<"copy"> {
  let summary = "Starts to copy 16 bytes to LDS, or zeros unless `wanted`";
  let description = [{
    On CDNA, the lanes' destinations must follow each other. With `cached`, the
    bytes stay in L1 for the copies of their neighbours.
  }];
  let arguments = (ins I32:$destination, I64:$source, I1:$wanted, UnitAttr:$cached);
}

def Lane_AwaitCopiesOp : Lane_Op<"await_copies"> {
  let summary = "Waits for the lane's copies";
  let assemblyFormat = "attr-dict";
}

// These are for a chip with a group instruction.

def Lane_PublishOp : Lane_Op<"publish"> {
  let summary = "Lets the matrix unit see what the lane has written to LDS";
  let description = "With `global`, it lets `bulk_copy` see global memory as the lane does.";
  let arguments = (ins UnitAttr:$global);
  let assemblyFormat = "(`global` $global^)? attr-dict";
}

def Lane_BulkCopyOp : Lane_Op<"bulk_copy"> {
  let summary = "Starts to copy `bytes` bytes to LDS, for which a barrier's phase then waits";
  let arguments = (ins I32:$destination, I64:$source, I32:$bytes, I32:$barrier);
}

def Lane_InitBarrierOp : Lane_Op<"init_barrier"> {
  let summary = "Makes 8 bytes of LDS a barrier, each of whose phases has `count` arrivals";
  let arguments = (ins I32:$barrier, I32:$count);
}

def Lane_ArriveOp : Lane_Op<"arrive"> {
  let summary = "Arrives at a barrier, now or once the lane's copies have";
  let arguments = (ins I32:$barrier, UnitAttr:$after_copies);
}

def Lane_AwaitPhaseOp : Lane_Op<"await_phase"> {
  let summary = "Waits until a barrier's latest phase of this parity has ended";
  let arguments = (ins I32:$barrier, I32:$parity);
}

def Lane_VoteOp : Lane_Op<"vote"> {
  let summary = "A `gpu.barrier` that tells whether the condition holds in some thread";
  let arguments = (ins I1:$condition);
  let results = (outs I1:$result);
}

def Lane_GroupBarrierOp : Lane_Op<"group_barrier"> {
  let summary = "A barrier for the waves of `count` groups, from `group` on";
  let arguments = (ins I32:$group,
      DefaultValuedOptionalAttr<ConfinedAttr<I32Attr, [IntPositive, IntMaxValue<8>]>, "1">:$count);
}

def Lane_SetRegistersOp : Lane_Op<"set_registers"> {
  let summary = "Changes the registers of each lane of a group";
  let arguments = (ins IndexBelow<257>:$before, IndexBelow<257>:$after);
  let assemblyFormat = "`from` $before `to` $after attr-dict";
  let hasVerifier = 1;
}

def Lane_AwaitLaunchOp : Lane_Op<"await_launch"> {
  let summary = "What `kvq_tile.await_launch` does";
  let arguments = (ins UnitAttr:$beside);
  let assemblyFormat = "(`beside` $beside^)? attr-dict";
}

def Lane_PermuteBytesOp : Lane_Op<"permute_bytes", [Pure]> {
  let summary = "Each byte of `selector` picks byte 0-3 of `low` or 4-7 of `high`";
  let description = "With `nibbles`, the selector's four lowest nibbles do.";
  let arguments = (ins I32:$low, I32:$high, I32:$selector, UnitAttr:$nibbles);
  let results = (outs I32:$result);
}

def Lane_ByteDotOp : Lane_Op<"byte_dot", [Pure]> {
  let summary = "`addend` plus the dot product of four bytes";
  let arguments = (ins I32:$lhs, I32:$rhs, I32:$addend, UnitAttr:$with_signs);
  let results = (outs I32:$result);
}

def Lane_HalfDotOp : Lane_Op<"half_dot", [Pure]> {
  let summary = "`addend` plus the dot product of two f16";
  let arguments = (ins I32:$lhs, I32:$rhs, F32:$addend);
  let results = (outs F32:$result);
}

def Lane_FromFp4Op : Lane_Op<"from_fp4", [Pure]> {
  let summary = "The two E2M1 of a byte as f16, times a power of two";
  let arguments = (ins I32:$source, IndexBelow<4>:$byte, F32:$scale);
  let results = (outs I32:$result);
  let assemblyFormat = "$source `[` $byte `]` `,` $scale attr-dict";
}

def Lane_ToFp8Op : Lane_Op<"to_fp8", [Pure]> {
  let summary = "Rounds four floats to OCP E4M3";
  let arguments = (ins Floats<4>:$source);
  let results = (outs I32:$result);
  let assemblyFormat = "$source attr-dict `:` type($source)";
}

def Lane_FromFp8Op : Lane_Op<"from_fp8", [Pure]> {
  let summary = "The two OCP E4M3 of half a word as floats";
  let arguments = (ins I32:$source, IndexBelow<2>:$half);
  let results = (outs FloatPair:$result);
  let assemblyFormat = "$source `[` $half `]` attr-dict";
}

def Lane_Fp8ToHalfOp : Lane_Op<"fp8_to_half", [Pure]> {
  let summary = "The two E4M3 of half a word, of the chip's own kind, as f16";
  let arguments = (ins I32:$source, IndexBelow<2>:$half);
  let results = (outs I32:$result);
  let assemblyFormat = "$source `[` $half `]` attr-dict";
}

#endif // KVQ_DIALECT_LANE_IR_LANEOPS_TD
