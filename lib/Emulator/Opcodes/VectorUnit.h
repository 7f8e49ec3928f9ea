// What all vector arithmetic shares: operands, modifiers, SDWA and DPP.

#ifndef KVQ_EMULATOR_OPCODES_VECTORUNIT_H
#define KVQ_EMULATOR_OPCODES_VECTORUNIT_H

#include "Opcodes/Table.h"

namespace kvq::emulator {

void bindVector(const Signature &signature, LaneLoop loop, unsigned traits,
                Syntax &syntax, Instruction &instruction);

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_OPCODES_VECTORUNIT_H
