#include "kvq/Target/Target.h"

#include "kvq/Target/ChipNames.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

namespace mlir::kvq {

static Bits bits(StringRef text) {
  Bits result;
  for (StringRef word : llvm::split(text, ' '))
    result.push_back(Bit::parse(word).value_or(Bit{}));
  return result;
}

static Layout layout(StringRef registers, StringRef lanes) {
  return {bits(registers), bits(lanes)};
}

namespace {
struct Table {
  Layout largeResult = layout("r0 r1 r3 r4", "c0 c1 c2 c3 c4 r2");
  MatrixInstruction large8{.name = "mfma_32x32x8_f16",
                           .lhs = layout("c0 c1", "r0 r1 r2 r3 r4 c2"),
                           .rhs = layout("r0 r1", "c0 c1 c2 c3 c4 r2"),
                           .result = largeResult,
                           .slots = 8};
  MatrixInstruction large16{.name = "mfma_32x32x16_f16",
                            .lhs = layout("c0 c1 c2", "r0 r1 r2 r3 r4 c3"),
                            .rhs = layout("r0 r1 r2", "c0 c1 c2 c3 c4 r3"),
                            .result = largeResult,
                            .slots = 8};
  MatrixInstruction largeScaled{
      .name = "mfma_scale_32x32x64_fp4_fp8",
      .lhs = layout("c0 c1 c2 c3 c4", "r0 r1 r2 r3 r4 c5"),
      .rhs = layout("r0 r1 r2 r3 r5", "c0 c1 c2 c3 c4 r4"),
      .result = largeResult,
      .slots = 16,
      .scaled = true};
  Layout mfmaResult = layout("r0 r1", "c0 c1 c2 c3 r2 r3");
  MatrixInstruction mfma16{.name = "mfma_16x16x16_f16",
                           .lhs = layout("c0 c1", "r0 r1 r2 r3 c2 c3"),
                           .rhs = layout("r0 r1", "c0 c1 c2 c3 r2 r3"),
                           .result = mfmaResult,
                           .slots = 4,
                           .larger = &large8};
  MatrixInstruction mfma32{.name = "mfma_16x16x32_f16",
                           .lhs = layout("c0 c1 c2", "r0 r1 r2 r3 c3 c4"),
                           .rhs = layout("r0 r1 r2", "c0 c1 c2 c3 r3 r4"),
                           .result = mfmaResult,
                           .slots = 4,
                           .larger = &large16,
                           .narrower = &narrow32};
  MatrixInstruction narrow32{.name = "mfma_16x8x32_f16",
                             .lhs = mfma32.lhs,
                             .rhs = layout("r0 r1 r2", "c0 c1 c2 _ r3 r4"),
                             .result = layout("r0 r1", "c0 c1 c2 _ r2 r3"),
                             .slots = 4,
                             .paired = &paired32,
                             .native = &mfma32};
  MatrixInstruction paired32{.name = "mfma_32x8x16_f16",
                             .lhs = layout("r0 c0 c1", "r1 r2 r3 r4 c2 c3"),
                             .rhs = narrow32.result,
                             .result = layout("r1 r2", "c0 c1 c2 r0 r3 r4"),
                             .slots = 4,
                             .native = &mfma32};
  MatrixInstruction mfmaScaled{
      .name = "mfma_scale_16x16x128_fp4_fp8",
      .lhs = layout("c0 c1 c2 c3 c4", "r0 r1 r2 r3 c5 c6"),
      .rhs = layout("r0 r1 r2 r3 r6", "c0 c1 c2 c3 r4 r5"),
      .result = mfmaResult,
      .slots = 8,
      .scaled = true,
      .larger = &largeScaled,
      .narrower = &narrowScaled};
  MatrixInstruction narrowScaled{
      .name = "mfma_scale_16x8x128_fp4_fp8",
      .lhs = mfmaScaled.lhs,
      .rhs = layout("r0 r1 r2 r3 r6", "c0 c1 c2 _ r4 r5"),
      .result = narrow32.result,
      .slots = 8,
      .scaled = true,
      .native = &mfmaScaled};

  MatrixInstruction mma{.name = "mma_16x8x16_f16",
                        .lhs = layout("c0 r3 c3", "c1 c2 r0 r1 r2"),
                        .rhs = layout("r0 r3", "r1 r2 c0 c1 c2"),
                        .result = layout("c0 r3", "c1 c2 r0 r1 r2"),
                        .slots = 2,
                        .hasGroupForm = true};
  MatrixInstruction mma8{.name = "mma_16x8x8_f16",
                         .lhs = layout("c0 r3", "c1 c2 r0 r1 r2"),
                         .rhs = layout("r0", "r1 r2 c0 c1 c2"),
                         .result = mma.result,
                         .slots = 1};
  // With its operands swapped: PTX's m is this n.
  MatrixInstruction wgmma{.name = "wgmma_f16",
                          .lhs = mma.lhs,
                          .rhs = mma.lhs.transposed(),
                          .result = mma.lhs.transposed(),
                          .slots = 4,
                          .readsLds = true};
  Layout bytes = layout("c0 c1 r3 c4", "c2 c3 r0 r1 r2");
  MatrixInstruction wgmmaBytes{.name = "wgmma_i8",
                               .lhs = bytes,
                               .rhs = bytes.transposed(),
                               .result = wgmma.result,
                               .slots = 4,
                               .readsLds = true,
                               .takesBytes = true};
  LaneTransposition movmatrix{.from = layout("c0", "c1 c2 r0 r1 r2"),
                              .to = layout("r0", "r1 r2 c0 c1 c2")};
  LaneTransposition ldmatrix{.from = layout("c0 c1 c2", "r0 r1 r2 r3 r4"),
                             .to = layout("r0 r3 r4", "r1 r2 c0 c1 c2")};
  LaneTransposition dsReadTr{.from = layout("c0 c1", "c2 c3 r0 r1 r2 r3"),
                             .to = layout("r0 r1", "c0 c1 c2 c3 r2 r3")};

  SmallVector<Target, 0> targets{{.chip = "gfx942",
                                  .isa = Isa::AMDGPU,
                                  .lanes = 64,
                                  .computeUnits = 304,
                                  .simdsPerUnit = 4,
                                  .maxWavesPerSimd = 8,
                                  .registersPerSimd = 512,
                                  .maxRegistersPerLane = 512,
                                  .workingRegisters = 68,
                                  .ldsBytesPerUnit = 64 << 10,
                                  .maxLdsBytesPerWorkgroup = 64 << 10,
                                  .bytesInFlight = 64 << 10,
                                  .narrowestCodeLoad = 16,
                                  .matrixInstructions = {&mfma16},
                                  .cutsPairs = true,
                                  .fp8 = Fp8Kind::FNUZ,
                                  .hasHalfDot = true,
                                  .unalignedAccess = true},
                                 {.chip = "gfx950",
                                  .isa = Isa::AMDGPU,
                                  .lanes = 64,
                                  .computeUnits = 256,
                                  .simdsPerUnit = 4,
                                  .maxWavesPerSimd = 8,
                                  .registersPerSimd = 512,
                                  .maxRegistersPerLane = 512,
                                  .workingRegisters = 68,
                                  .ldsBytesPerUnit = 160 << 10,
                                  .maxLdsBytesPerWorkgroup = 160 << 10,
                                  .bytesInFlight = 64 << 10,
                                  .narrowestCodeLoad = 16,
                                  .matrixInstructions = {&mfma32, &mfma16},
                                  .scaledMatrixInstruction = &mfmaScaled,
                                  .transposingLoad = dsReadTr,
                                  .transposesValues = true,
                                  .loadsToLds = true,
                                  .swapsRows = true,
                                  .convertsFp4 = true,
                                  .hasHalfDot = true,
                                  .unalignedAccess = true,
                                  .hasPackedFp32Fault = true},
                                 {.chip = "sm_90",
                                  .isa = Isa::NVPTX,
                                  .lanes = 32,
                                  .computeUnits = 132,
                                  .simdsPerUnit = 4,
                                  .maxWavesPerSimd = 16,
                                  .registersPerSimd = 512,
                                  .maxRegistersPerLane = 256,
                                  .workingRegisters = 32,
                                  .ldsBytesPerUnit = 228 << 10,
                                  .maxLdsBytesPerWorkgroup = 48 << 10,
                                  .maxLdsBytesOnRequest = 227 << 10,
                                  .bytesInFlight = 24 << 10,
                                  .narrowestCodeLoad = 4,
                                  .matrixInstructions = {&mma},
                                  .normInstruction = &mma8,
                                  .groupInstruction = &wgmma,
                                  .groupByteInstruction = &wgmmaBytes,
                                  .transposition = movmatrix,
                                  .transposingLoad = ldmatrix,
                                  .permutesByNibbles = true,
                                  .readsTakeSlots = true,
                                  .needsScalarsLast = true,
                                  .votesAtBarrier = true,
                                  .addsUpLanes = true,
                                  .warmsRanges = true,
                                  .hasOneL2 = true,
                                  .overlapsLaunches = true}};
};
} // namespace

/// The instruction takes both operands' scales from the same lanes.
Layout MatrixInstruction::rhsScales(int64_t groups, int64_t columns) const {
  Layout one = lhs.reducedTo(m(), k() / 32).transposed().renamed([&](Bit bit) {
    return bit.axis == Axis::Column && n() >> bit.position <= 1 ? Bit{} : bit;
  });
  Layout all = one.renamed([&](Bit bit) {
    return bit.axis == Axis::Row && groups >> bit.position <= 1 ? Bit{} : bit;
  });
  for (auto [axis, extent] :
       {std::pair(Axis::Row, groups), std::pair(Axis::Column, columns)})
    for (unsigned bit = llvm::Log2_64(one.extent(axis));
         bit < llvm::Log2_64(extent); ++bit)
      all.registers.push_back({axis, bit});
  return all;
}

static SmallVector<const MatrixInstruction *>
listInstructions(const Target &target) {
  SmallVector<const MatrixInstruction *> all(
      ArrayRef(target.matrixInstructions));
  all.append({target.scaledMatrixInstruction, target.normInstruction,
              target.groupInstruction, target.groupByteInstruction});
  llvm::erase(all, nullptr);
  for (size_t i = 0; i < all.size(); ++i)
    for (const MatrixInstruction *twin :
         {all[i]->larger, all[i]->narrower, all[i]->paired})
      if (twin)
        all.push_back(twin);
  return all;
}

bool Target::has(const MatrixInstruction *instruction) const {
  return llvm::is_contained(listInstructions(*this), instruction);
}

static int64_t wholeGranules(int64_t registers) { return registers / 8 * 8; }

/// With one group of consumers, two workgroups share a unit.
int64_t Target::startRegisters(int64_t consumers) const {
  int64_t waves = (consumers + groupWaves) * (consumers == groupWaves ? 2 : 1);
  return wholeGranules(registersPerSimd * simdsPerUnit / waves);
}

int64_t Target::consumerRegisters(int64_t consumers,
                                  int64_t ofProducers) const {
  int64_t start = startRegisters(consumers);
  return std::min(
      maxRegistersPerLane,
      wholeGranules(start + (start - ofProducers) * groupWaves / consumers));
}

ArrayRef<Target> allTargets() {
  static const Table table;
  return table.targets;
}

std::string canonicalChip(StringRef typed) {
  const std::string lower = typed.trim().lower();
  // kvq's code objects load with either setting of these features.
  StringRef name = lower;
  for (int pass = 0; pass < 2; ++pass)
    for (StringRef setting : {":xnack+", ":xnack-", ":sramecc+", ":sramecc-"})
      name.consume_back(setting);
  SmallVector<StringRef> words;
  llvm::SplitString(name, words, " -");
  for (const StringRef word : words) {
    const StringRef chip =
        llvm::StringSwitch<StringRef>(word)
            .Cases({"mi300", "mi300a", "mi300x", "mi308x", "mi325", "mi325x"},
                   "gfx942")
            .Cases({"mi350", "mi350x", "mi355", "mi355x"}, "gfx950")
            .Cases({"h20", "h100", "h200", "h800", "gh200", "sm90", "sm_90a"},
                   "sm_90")
            .Default("");
    if (!chip.empty())
      return chip.str();
  }
  return name.str();
}

const Target *findTarget(StringRef chip, Location loc) {
  SmallVector<StringRef> chips;
  for (const Target &target : allTargets()) {
    if (target.chip == canonicalChip(chip))
      return &target;
    chips.push_back(target.chip);
  }
  emitError(loc) << "expected the chip to be one of " << llvm::join(chips, ", ")
                 << ", but got "
                 << (chip.empty() ? "none" : ("'" + chip + "'").str());
  return nullptr;
}

const MatrixInstruction *findMatrixInstruction(StringRef name) {
  for (const Target &target : allTargets())
    for (const MatrixInstruction *instruction : listInstructions(target))
      if (instruction->name == name)
        return instruction;
  return nullptr;
}

} // namespace mlir::kvq
