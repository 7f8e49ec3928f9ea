#include "Opcodes/Dpp.h"

#include "Fault.h"

namespace kvq::emulator {
namespace {

constexpr int kNoLane = -1;

int inRow(int lane, int column) {
  return column >= 0 && column < 16 ? (lane & ~15) + column : kNoLane;
}

int broadcastSource(int lane, int last) {
  if (last == 15)
    return lane >= 16 ? (lane & ~15) - 1 : kNoLane;
  return lane >= 32 ? 31 : kNoLane;
}

struct Control {
  const char *name;
  int (*source)(int lane, int amount);
};

constexpr std::array<Control, 9> kControls = {{
    {"row_shl", [](int lane, int n) { return inRow(lane, lane % 16 + n); }},
    {"row_shr", [](int lane, int n) { return inRow(lane, lane % 16 - n); }},
    {"row_ror", [](int lane, int n) { return inRow(lane, (lane - n) & 15); }},
    {"row_newbcast", inRow},
    {"row_bcast", broadcastSource},
    {"wave_shl", [](int lane, int) { return lane < 63 ? lane + 1 : kNoLane; }},
    {"wave_shr", [](int lane, int) { return lane - 1; }},
    {"wave_rol", [](int lane, int) { return (lane + 1) & 63; }},
    {"wave_ror", [](int lane, int) { return (lane - 1) & 63; }},
}};

std::function<int(int)> takeControl(Syntax &syntax) {
  if (auto quad = syntax.takeList("quad_perm", 2))
    return [picks = static_cast<int>(*quad)](int lane) {
      return (lane & ~3) + (picks >> 2 * (lane & 3) & 3);
    };
  if (syntax.takeFlag("row_mirror"))
    return [](int lane) { return lane ^ 15; };
  if (syntax.takeFlag("row_half_mirror"))
    return [](int lane) { return lane ^ 7; };
  for (const Control &control : kControls)
    if (auto amount = syntax.takeInteger(control.name))
      return [&control, n = static_cast<int>(*amount)](int lane) {
        return control.source(lane, n);
      };
  fail("unknown DPP control");
}

} // namespace

Dpp::Dpp(Syntax &syntax) : zeroFills(syntax.takeFlag("bound_ctrl")) {
  std::function<int(int)> source = takeControl(syntax);
  uint64_t rows = syntax.takeInteger("row_mask").value_or(0xf);
  uint64_t banks = syntax.takeInteger("bank_mask").value_or(0xf);
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    sources[lane] = source(static_cast<int>(lane));
    enabled |= (rows >> lane / 16 & banks >> lane / 4 % 4 & 1) << lane;
  }
}

Row Dpp::permute(const Row &values, uint64_t exec) const {
  Row moved;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    moved[lane] = hasSource(lane, exec) ? values[sources[lane]] : 0;
  return moved;
}

uint64_t Dpp::writtenLanes(uint64_t exec) const {
  uint64_t lanes = exec & enabled;
  if (!zeroFills)
    for (unsigned lane = 0; lane < kLanes; ++lane)
      lanes &= ~(uint64_t{!hasSource(lane, exec)} << lane);
  return lanes;
}

} // namespace kvq::emulator
