// Which compiler this is.

#include "kvq/Compiler/kvq.h"
#include "kvq/Target/VectorUnit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SHA256.h"

#include <link.h>

// The linker puts this symbol on the library's own ELF header.
extern "C" const ElfW(Ehdr) elfHeader asm("__ehdr_start")
    __attribute__((visibility("hidden")));

/// The notes hold the build id, which is the linker's hash of the whole file.
/// They are read from memory, because the file may since have been replaced.
static std::string digestNotes() {
  const auto *base = reinterpret_cast<const uint8_t *>(&elfHeader);
  const auto *segments =
      reinterpret_cast<const ElfW(Phdr) *>(base + elfHeader.e_phoff);
  llvm::SHA256 digest;
  for (const ElfW(Phdr) &segment : llvm::ArrayRef(segments, elfHeader.e_phnum))
    if (segment.p_type == PT_NOTE)
      digest.update(llvm::ArrayRef(base + segment.p_vaddr, segment.p_memsz));
  digest.update(mlir::kvq::findHostVectorUnit().name);
  return llvm::toHex(digest.final(), /*LowerCase=*/true);
}

const char *kvqCompilerVersion() { return KVQ_VERSION; }

const char *kvqCompilerDigest() {
  static const std::string digest = digestNotes();
  return digest.c_str();
}
