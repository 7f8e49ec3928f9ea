// A bundle's code object as a hal.executable.source.

#include "Executable.h"
#include "Unregistered.h"
#include "kvq/Compiler/Compiler.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::kvq::iree {

/// IREE's names for the backend and for the format of its executables.
static StringRef getTargetNames(Isa isa) {
  switch (isa) {
  case Isa::AMDGPU:
    return R"("rocm", "rocm-hsaco-fb")";
  case Isa::NVPTX:
    return R"("cuda", "cuda-nvptx-fb")";
  }
  llvm_unreachable("unknown instruction set");
}

static Attribute getObjects(Builder &b, const Bundle &compiled, Isa isa) {
  const std::string object = llvm::formatv(
      R"(path = "{0}", data = dense<"0x{1}"> : vector<{2}xi8>)",
      compiled.manifest.codeObject, llvm::toHex(compiled.codeObject),
      compiled.codeObject.size());
  return getAttribute(b, "hal",
                      ("executable.objects<{#hal.executable.target<" +
                       getTargetNames(isa) + "> = [#hal.executable.object<{" +
                       object + "}>]}>")
                          .str());
}

static Attribute getLayout(Builder &b, const bundle::Entry &entry,
                           const bundle::Launch &launch) {
  SmallVector<StringRef> bindings;
  for (const bundle::Argument &argument : launch.arguments)
    if (isBinding(argument))
      bindings.push_back(
          isWritable(entry, argument)
              ? "#hal.pipeline.binding<storage_buffer>"
              : "#hal.pipeline.binding<storage_buffer, ReadOnly>");
  return getAttribute(
      b, "hal",
      llvm::formatv("pipeline.layout<constants = {0}, bindings = [{1}]>",
                    launch.arguments.size() - bindings.size(),
                    llvm::join(bindings, ", "))
          .str());
}

FailureOr<Entries> createKernelExecutable(ImplicitLocOpBuilder &b,
                                          StringRef name, ModuleOp program,
                                          const Backend &backend, Isa isa) {
  FailureOr<Bundle> compiled = compile(program, backend);
  if (failed(compiled))
    return failure();

  Operation *executable =
      createOp(b, "hal.executable.source", {}, {},
               {{"sym_name", b.getStringAttr(name)},
                {"sym_visibility", b.getStringAttr("private")},
                {"objects", getObjects(b, *compiled, isa)}},
               /*regions=*/1);
  const OpBuilder::InsertionGuard guard(b);
  b.createBlock(&executable->getRegion(0));
  int64_t ordinal = 0;
  llvm::StringSet<> kernels;
  for (const bundle::Entry &entry : compiled->manifest.entries) {
    for (const bundle::Launch &launch : entry.launches) {
      if (!kernels.insert(launch.kernel).second)
        continue;
      Operation *exported =
          createOp(b, "hal.executable.export", {}, {},
                   {{"sym_name", b.getStringAttr(launch.kernel)},
                    {"ordinal", b.getIndexAttr(ordinal++)},
                    {"layout", getLayout(b, entry, launch)},
                    {"workgroup_size", b.getIndexArrayAttr(launch.workgroup)}},
                   /*regions=*/2);
      if (launch.dynamicLdsBytes != 0)
        exported->setAttr("workgroup_local_memory",
                          b.getIndexAttr(launch.dynamicLdsBytes));
      forwardGrid(b.getLoc(), exported->getRegion(0),
                  getType(b, "hal", "device"), "hal.return");
    }
  }
  createOp(b, "hal.executable.source_end");
  return std::move(compiled->manifest.entries);
}

} // namespace mlir::kvq::iree
