// Branches, EXEC, waits, barriers and the mode register.

#include "Fault.h"
#include "Opcodes/Table.h"
#include "Wave.h"

namespace kvq::emulator {
namespace {

Operand scalarPair(const Syntax &syntax, size_t index) {
  const Operand &operand = syntax.operand(index);
  if (operand.count != 2 || operand.isVector())
    fail("unknown operand '{0}'", operand.text);
  return operand;
}

/// Branches if `condition` being non-zero equals `onNonZero`.
void addBranch(OpcodeTable &table, const char *mnemonic,
               const Operand &condition, bool onNonZero) {
  table.add(mnemonic, Unit::Scalar, [=](Syntax &, Instruction &instruction) {
    uint64_t target = instruction.address + instruction.bytes +
                      4 * i64{static_cast<i16>(instruction.firstWord)};
    Uniform value(condition, Type::UInt64);
    instruction.addRead(condition);
    instruction.execute = [=](Wave &wave) {
      bool nonZero = value.read(wave.state()) != 0;
      // Undefined bits of a mask are harmless unless they decide the branch.
      if (nonZero != (value.read(wave.registers.shadowOperands()) != 0))
        wave.registers.requireDefined(condition, 1, "a branch");
      if (nonZero == onNonZero)
        wave.jump(target);
    };
  });
}

void addSaveExec(OpcodeTable &table, const std::string &operation,
                 u64 (*combine)(u64 source, u64 exec)) {
  table.add("s_" + operation + "_saveexec_b64", Unit::Scalar,
            [=](Syntax &syntax, Instruction &instruction) {
              Operand saved = scalarPair(syntax, 0);
              Uniform source(syntax.operand(1), Type::UInt64);
              instruction.addRead(syntax.operand(1));
              instruction.addWrite(saved);
              instruction.addWrite(Operand::registers(kExec, 2));
              instruction.addWrite(Operand::registers(kScc, 1));
              instruction.compute = [=](State &state) {
                u64 exec = combine(source.read(state), state.exec());
                state.setPair(saved.id, state.exec());
                state.setPair(kExec, exec);
                state.scalars[kScc] = exec != 0;
              };
            });
}

void addEffect(OpcodeTable &table, const char *mnemonic,
               void (*effect)(Wave &)) {
  table.add(mnemonic, Unit::Scalar,
            [=](Syntax &syntax, Instruction &instruction) {
              syntax.takeAll();
              instruction.execute = effect;
            });
}

void waitForCounters(Wave &wave) {
  u32 word = wave.instruction().firstWord;
  wave.wait((word & 0xf) | (word >> 14 & 3) << 4, word >> 8 & 0xf);
}

/// s_getpc saves the next address, s_setpc jumps, and s_swappc does both.
void addIndirect(OpcodeTable &table, const char *mnemonic, bool saves,
                 bool jumps) {
  table.add(mnemonic, Unit::Scalar,
            [=](Syntax &syntax, Instruction &instruction) {
              Operand saved = saves ? scalarPair(syntax, 0) : Operand();
              Operand target = jumps ? scalarPair(syntax, saves) : Operand();
              u64 following = instruction.address + instruction.bytes;
              instruction.addWrite(saved);
              instruction.addRead(target);
              instruction.execute = [=](Wave &wave) {
                u64 base = wave.machine.imageBase;
                if (jumps) {
                  wave.registers.requireDefined(target, 1, "a branch");
                  wave.jump(wave.state().pair(target.id) - base);
                }
                if (saves)
                  wave.registers.apply([&](State &state) {
                    state.setPair(saved.id, base + following);
                  });
              };
            });
}

/// Compilers set these two fields around divisions and FP8 conversions.
void bindSetMode(Syntax &syntax, Instruction &instruction) {
  constexpr u16 kF32DenormalField = 0x0901;
  constexpr u16 kSaturateField = 0x05c1;
  auto field = static_cast<u16>(instruction.firstWord);
  u64 mode = syntax.operand(1).constantBits(Type::Int32);
  if (field == kSaturateField) {
    instruction.addWrite(Operand::registers(kSaturate, 1));
    instruction.compute = [=](State &state) {
      state.scalars[kSaturate] = mode & 1;
    };
  } else if (field == kF32DenormalField && (mode == 0 || mode == 3)) {
    instruction.execute = [=](Wave &wave) {
      wave.state().flushesF32Denormals = mode == 0;
    };
  } else {
    fail("unknown operand: only FP16_OVFL and f32 denormal modes 0 and 3 can "
         "be set");
  }
}

} // namespace

void addControl(OpcodeTable &t) {
  addBranch(t, "s_branch", Operand::constant(1), true);
  addBranch(t, "s_cbranch_scc0", Operand::registers(kScc, 1), false);
  addBranch(t, "s_cbranch_scc1", Operand::registers(kScc, 1), true);
  addBranch(t, "s_cbranch_vccz", Operand::registers(kVcc, 2), false);
  addBranch(t, "s_cbranch_vccnz", Operand::registers(kVcc, 2), true);
  addBranch(t, "s_cbranch_execz", Operand::registers(kExec, 2), false);
  addBranch(t, "s_cbranch_execnz", Operand::registers(kExec, 2), true);
  addIndirect(t, "s_getpc_b64", true, false);
  addIndirect(t, "s_setpc_b64", false, true);
  addIndirect(t, "s_swappc_b64", true, true);

  addSaveExec(t, "and", [](u64 a, u64 exec) { return a & exec; });
  addSaveExec(t, "or", [](u64 a, u64 exec) { return a | exec; });
  addSaveExec(t, "xor", [](u64 a, u64 exec) { return a ^ exec; });
  addSaveExec(t, "andn1", [](u64 a, u64 exec) { return ~a & exec; });
  addSaveExec(t, "andn2", [](u64 a, u64 exec) { return a & ~exec; });
  addSaveExec(t, "orn2", [](u64 a, u64 exec) { return a | ~exec; });

  for (const char *hint : {"s_nop", "s_sleep", "s_setprio"})
    addEffect(t, hint, [](Wave &) {});
  addEffect(t, "s_waitcnt", waitForCounters);
  addEffect(t, "s_barrier",
            [](Wave &wave) { wave.status = Wave::Status::AtBarrier; });
  addEffect(t, "s_endpgm", [](Wave &wave) {
    wave.wait(0, 0);
    wave.status = Wave::Status::Ended;
  });
  addEffect(t, "s_trap", [](Wave &) { fail("the kernel traps"); });
  t.add("s_setreg_imm32_b32", Unit::Scalar, bindSetMode);
}

} // namespace kvq::emulator
