#ifndef KVQ_DIALECT_WORKGROUP_IR_WORKGROUPBASE_TD
#define KVQ_DIALECT_WORKGROUP_IR_WORKGROUPBASE_TD

include "kvq/Dialect/KVQ/IR/KVQInterfaces.td"
include "kvq/Dialect/KVQ/IR/KVQTypes.td"
include "kvq/Dialect/Tile/IR/TileBase.td"
include "kvq/Dialect/Workgroup/IR/WorkgroupEnums.td"

def Workgroup_Dialect : Dialect {
  let name = "kvq_wg";
  let cppNamespace = "::mlir::kvq::wg";
  let summary = "Internal: a kernel's algorithm, on whole tiles";
  let description = [{
    A kernel of this level names tensors, rows and codes. It has no pointer or
    byte offset, and says nothing of a chip outside the attributes of `batch`.

    A tile is a two-dimensional tensor whose extents are powers of two. One
    with more columns than its rows have channels is padded, and the padding
    may hold anything.
  }];
  let dependentDialects = ["::mlir::kvq::KVQDialect",
                           "::mlir::kvq::tile::TileDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

def Wg_SideAttr : EnumAttr<Workgroup_Dialect, KVQ_Side, "side"> {
  let cppNamespace = "::mlir::kvq::wg";
}
def Wg_FactorAttr : EnumAttr<Workgroup_Dialect, Wg_Factor, "factor">;

def Wg_F32CodesAttr : AttrDef<Workgroup_Dialect, "F32Codes",
    [DeclareAttrInterfaceMethods<KVQ_EncodingAttrInterface,
                                 ["decodeLevels", "getCodeType"]>]> {
  let mnemonic = "f32_codes";
  let summary = "The encoding of a raw chunk of f32, which no cache can have";
}

class Wg_Type<string name, string keyword> : TypeDef<Workgroup_Dialect, name> {
  let mnemonic = keyword;
}

def Wg_BatchType : Wg_Type<"Batch", "batch"> {
  let summary = "the sequences of an attention op";
}

def Wg_SplitType : Wg_Type<"Split", "split"> {
  let summary = "some queries of one KV head, and a run of the tokens they see";
}

def Wg_SoftmaxType : Wg_Type<"Softmax", "softmax"> {
  let summary = "the running maximum and sums of an online softmax";
}

def Wg_RowsType : Wg_Type<"Rows", "rows"> {
  let summary = "a token and a head for each row of a tile";
  let parameters = (ins "int64_t":$count);
  let assemblyFormat = "`<` $count `>`";
  let genVerifyDecl = 1;
}

def Wg_CodesType : Wg_Type<"Codes", "codes"> {
  let summary = "the codes and fields of a tile's rows";
  let parameters = (ins "int64_t":$rows, "int64_t":$channels,
                        "::mlir::kvq::EncodingAttrInterface":$encoding);
  let assemblyFormat = "`<` custom<Extents>($rows, $channels) `,` $encoding `>`";
  let genVerifyDecl = 1;
}

#endif // KVQ_DIALECT_WORKGROUP_IR_WORKGROUPBASE_TD
