#include "kvq/Target/VectorUnit.h"

#include "kvq/Support/HostFeatures.h"
#include "mlir/IR/Diagnostics.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/TargetParser/Triple.h"

namespace mlir::kvq {

static VectorUnit withTiles(VectorUnit unit) {
  unit.name = "amx";
  unit.extensions.append({"amx-tile", "amx-bf16"});
  unit.hasTiles = true;
  return unit;
}

/// The better ones first.
static ArrayRef<VectorUnit> allVectorUnits() {
  static const llvm::Triple host(llvm::sys::getProcessTriple());
  static const VectorUnit avx512{
      .name = "avx512",
      .architecture = "x86_64",
      .extensions = {"avx2", "f16c", "fma", "avx512f", "avx512bw", "avx512dq",
                     "avx512vl"},
      .lanes = 16,
      .registers = 32,
      .permutation = "llvm.x86.avx512.permvar.sf.512"};
  static const std::array<VectorUnit, 5> units{{
      withTiles(avx512),
      avx512,
      {.name = "avx2",
       .architecture = "x86_64",
       .extensions = {"avx2", "f16c", "fma"},
       .lanes = 8,
       .registers = 16,
       .permutation = "llvm.x86.avx2.permps"},
      {.name = "neon",
       .architecture = "aarch64",
       .extensions = {"neon"},
       .lanes = 4,
       .registers = 32,
       .permutation = "llvm.aarch64.neon.tbl4",
       .permutesBytes = true},
      {.name = "none", .architecture = host.getArchName()},
  }};
  return units;
}

const VectorUnit &findHostVectorUnit() {
  return *llvm::find_if(allVectorUnits(), [](const VectorUnit &unit) {
    return llvm::all_of(unit.extensions, ::kvq::hostHasFeature);
  });
}

const VectorUnit *findVectorUnit(StringRef name, Location loc) {
  if (name.empty())
    return &findHostVectorUnit();
  for (const VectorUnit &unit : allVectorUnits())
    if (name.equals_insensitive(unit.name))
      return &unit;
  emitError(loc) << "expected vectors to be one of "
                 << llvm::join(llvm::map_range(allVectorUnits(),
                                               std::mem_fn(&VectorUnit::name)),
                               ", ")
                 << ", but got '" << name << "'";
  return nullptr;
}

} // namespace mlir::kvq
