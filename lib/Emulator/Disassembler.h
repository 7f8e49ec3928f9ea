// LLVM's disassembler, made safe for any bytes.

#ifndef KVQ_EMULATOR_DISASSEMBLER_H
#define KVQ_EMULATOR_DISASSEMBLER_H

#include "Chip.h"

#include "llvm/ADT/ArrayRef.h"

#include <memory>
#include <optional>
#include <string>

namespace kvq::emulator {

class Disassembler {
public:
  struct Decoded {
    unsigned bytes;
    std::string text;
  };

  explicit Disassembler(const Chip &chip);

  /// The first instruction of `code`, if it starts with one.
  std::optional<Decoded> decode(llvm::ArrayRef<uint8_t> code,
                                uint64_t address) const;

private:
  std::unique_ptr<void, void (*)(void *)> context;
};

} // namespace kvq::emulator

#endif // KVQ_EMULATOR_DISASSEMBLER_H
