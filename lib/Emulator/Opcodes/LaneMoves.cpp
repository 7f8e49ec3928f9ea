// Moves between lanes and registers, apart from DPP.

#include "Fault.h"
#include "Opcodes/Table.h"
#include "Wave.h"

namespace kvq::emulator {
namespace {

/// The first register that the instruction writes.
unsigned written(const Syntax &syntax, size_t index, Instruction &instruction) {
  const Operand &operand = syntax.operand(index);
  if (!operand.isRegister())
    fail("unknown operand '{0}'", operand.text);
  instruction.addWrite(operand);
  return operand.id;
}

unsigned vectorSource(const Syntax &syntax, size_t index,
                      Instruction &instruction) {
  const Operand &operand = syntax.operand(index);
  if (!operand.isVector())
    fail("expected a vector register, got '{0}'", operand.text);
  instruction.addRead(operand);
  return operand.id;
}

Uniform uniformSource(const Syntax &syntax, size_t index,
                      Instruction &instruction) {
  instruction.addRead(syntax.operand(index));
  return {syntax.operand(index), Type::Int32};
}

/// One dword of a source that may be a vector, a scalar or a constant.
std::function<Row(const State &)> dwordSource(Operand operand, unsigned dword,
                                              Instruction &instruction) {
  if (operand.isRegister()) {
    operand = Operand::registers(operand.id + dword, 1);
    dword = 0;
  }
  instruction.addRead(operand);
  if (operand.isVector())
    return [id = operand.id](const State &state) { return state.row(id); };
  return [dword, value = Uniform(operand, Type::Int32)](const State &state) {
    Row row;
    row.fill(static_cast<u32>(value.read(state) >> 32 * dword));
    return row;
  };
}

void bindReadLane(Syntax &syntax, Instruction &instruction) {
  unsigned to = written(syntax, 0, instruction);
  unsigned from = vectorSource(syntax, 1, instruction);
  Uniform lane = uniformSource(syntax, 2, instruction);
  instruction.compute = [=](State &state) {
    state.scalars[to] = state.row(from)[lane.read(state) % kLanes];
  };
}

void bindReadFirstLane(Syntax &syntax, Instruction &instruction) {
  unsigned to = written(syntax, 0, instruction);
  unsigned from = vectorSource(syntax, 1, instruction);
  instruction.compute = [=](State &state) {
    state.scalars[to] =
        state.row(from)[std::countr_zero(state.exec()) % kLanes];
  };
}

void bindWriteLane(Syntax &syntax, Instruction &instruction) {
  unsigned to = written(syntax, 0, instruction);
  Uniform value = uniformSource(syntax, 1, instruction);
  Uniform lane = uniformSource(syntax, 2, instruction);
  instruction.compute = [=](State &state) {
    state.row(to)[lane.read(state) % kLanes] = value.read(state);
  };
}

/// Counts the bits of one half of a mask that lie below each lane.
template <unsigned FirstLane>
void bindMaskedCount(Syntax &syntax, Instruction &instruction) {
  unsigned to = written(syntax, 0, instruction);
  auto mask = dwordSource(syntax.operand(1), 0, instruction);
  auto base = dwordSource(syntax.operand(2), 0, instruction);
  instruction.compute = [=](State &state) {
    Row masks = mask(state);
    Row counts = base(state);
    for (unsigned lane = 0; lane < kLanes; ++lane)
      counts[lane] +=
          std::popcount(u64{masks[lane]} << FirstLane & ((u64{1} << lane) - 1));
    writeLanes(state.row(to), counts, state.exec());
  };
}

void bindPackedMove(Syntax &syntax, Instruction &instruction) {
  unsigned to = written(syntax, 0, instruction);
  unsigned selects = syntax.takeList("op_sel").value_or(0);
  // Each half of the result has a source of its own, so op_sel_hi is idle.
  syntax.take("op_sel_hi");
  auto low = dwordSource(syntax.operand(1), selects & 1, instruction);
  auto high = dwordSource(syntax.operand(2), selects >> 1 & 1, instruction);
  instruction.compute = [=](State &state) {
    Row second = high(state);
    writeLanes(state.row(to), low(state), state.exec());
    writeLanes(state.row(to + 1), second, state.exec());
  };
}

/// Trades the first register's lanes that have the bit `Distance` for the
/// second's that lack it. A distance of zero swaps the registers.
template <unsigned Distance>
void bindSwap(Syntax &syntax, Instruction &instruction) {
  unsigned first = vectorSource(syntax, 0, instruction);
  unsigned second = vectorSource(syntax, 1, instruction);
  written(syntax, 0, instruction);
  written(syntax, 1, instruction);
  // These two only matter when a partner is inactive.
  syntax.take("bound_ctrl");
  syntax.take("fi");
  instruction.compute = [=](State &state) {
    forEachLane(state.exec(), [&](unsigned lane) {
      if (!hasLane(state.exec(), lane ^ Distance))
        fail("lane {0} swaps with the inactive lane {1}", lane,
             lane ^ Distance);
      if ((lane & Distance) == Distance)
        std::swap(state.row(first)[lane], state.row(second)[lane ^ Distance]);
    });
  };
}

/// Completes an instruction that crosses the LDS without touching its memory.
void throughLds(Instruction &instruction, std::function<void(State &)> move) {
  instruction.isLoad = true;
  instruction.execute = [move = std::move(move)](Wave &wave) {
    wave.counters.issue(WaitCounters::Lds, wave.instruction());
    wave.machine.stats.totals.lds += kLdsPermuteCost;
    wave.registers.apply(move);
  };
}

/// An inactive lane supplies zero.
template <typename SourceLane>
void gather(State &state, unsigned to, unsigned from, SourceLane sourceLane) {
  Row moved;
  uint64_t exec = state.exec();
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    unsigned source = sourceLane(lane) % kLanes;
    moved[lane] = hasLane(exec, source) ? state.row(from)[source] : 0;
  }
  writeLanes(state.row(to), moved, exec);
}

template <bool Backward>
void bindPermute(Syntax &syntax, Instruction &instruction) {
  unsigned to = written(syntax, 0, instruction);
  unsigned address = vectorSource(syntax, 1, instruction);
  unsigned from = vectorSource(syntax, 2, instruction);
  u32 offset = syntax.takeInteger("offset").value_or(0);
  throughLds(instruction, [=](State &state) {
    auto partner = [&](unsigned lane) {
      return (state.row(address)[lane] + offset) / 4 % kLanes;
    };
    if constexpr (Backward) {
      gather(state, to, from, partner);
    } else {
      Row moved{};
      forEachLane(state.exec(), [&](unsigned lane) {
        moved[partner(lane)] = state.row(from)[lane];
      });
      writeLanes(state.row(to), moved, state.exec());
    }
  });
}

void bindSwizzle(Syntax &syntax, Instruction &instruction) {
  unsigned to = written(syntax, 0, instruction);
  unsigned from = vectorSource(syntax, 1, instruction);
  u32 pattern = instruction.firstWord & 0xffff;
  if (pattern >= 0xc000)
    fail("unknown modifier: the rotate and FFT swizzles");
  syntax.take("offset");
  throughLds(instruction, [=](State &state) {
    gather(state, to, from, [=](unsigned lane) {
      if (pattern & 0x8000)
        return (lane & ~3U) | (pattern >> 2 * (lane % 4) & 3);
      return (lane & 32) |
             ((((lane & pattern) | pattern >> 5) ^ pattern >> 10) & 31);
    });
  });
}

} // namespace

void addLaneMoves(OpcodeTable &table) {
  table.add("v_readlane_b32", Unit::Vector, bindReadLane);
  table.add("v_readfirstlane_b32", Unit::Vector, bindReadFirstLane);
  table.add("v_writelane_b32", Unit::Vector, bindWriteLane);
  table.add("v_mbcnt_lo_u32_b32", Unit::Vector, bindMaskedCount<0>);
  table.add("v_mbcnt_hi_u32_b32", Unit::Vector, bindMaskedCount<32>);
  table.add("v_pk_mov_b32", Unit::Vector, bindPackedMove);
  table.add("v_swap_b32", Unit::Vector, bindSwap<0>);
  table.add("v_permlane16_swap_b32", Unit::Vector, bindSwap<16>);
  table.add("v_permlane32_swap_b32", Unit::Vector, bindSwap<32>);
  table.add("ds_bpermute_b32", Unit::Lds, bindPermute<true>);
  table.add("ds_permute_b32", Unit::Lds, bindPermute<false>);
  table.add("ds_swizzle_b32", Unit::Lds, bindSwizzle);
}

} // namespace kvq::emulator
