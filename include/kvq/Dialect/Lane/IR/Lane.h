// The internal lane dialect.

#ifndef KVQ_DIALECT_LANE_IR_LANE_H
#define KVQ_DIALECT_LANE_IR_LANE_H

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "kvq/Dialect/Lane/IR/LaneDialect.h.inc"

#define GET_OP_CLASSES
#include "kvq/Dialect/Lane/IR/LaneOps.h.inc"

#endif // KVQ_DIALECT_LANE_IR_LANE_H
