#include "kvq/Compiler/Input.h"

#include "kvq/Support/TextCheck.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Support/ConvertUTF.h"
#include "llvm/Support/FileSystem.h"

namespace mlir::kvq {

namespace fs = llvm::sys::fs;
using llvm::MemoryBuffer;

static llvm::Error refuse(StringRef name, const Twine &reason) {
  return llvm::createStringError("cannot read '" + name + "': " + reason);
}

static llvm::Error refuseSize(StringRef name, uint64_t largest,
                              const Twine &got) {
  return refuse(name, "expected at most " + Twine(largest) +
                          " bytes, but got " + got);
}

/// A pipe or a device tells no size, and may never end.
static Input readStream(fs::file_t file, StringRef name, uint64_t largest) {
  std::string bytes;
  std::vector<char> chunk(1 << 16);
  while (bytes.size() <= largest) {
    llvm::Expected<size_t> count = fs::readNativeFile(file, chunk);
    if (!count)
      return refuse(name, toString(count.takeError()));
    if (*count == 0)
      return MemoryBuffer::getMemBufferCopy(bytes, name);
    bytes.append(chunk.data(), *count);
  }
  return refuseSize(name, largest, "more");
}

Input readInput(StringRef path, uint64_t largest) {
  if (path == "-")
    return readStream(fs::getStdinHandle(), "<stdin>", largest);
  llvm::Expected<fs::file_t> file = fs::openNativeFileForRead(path);
  if (!file)
    return refuse(path, toString(file.takeError()));
  const llvm::scope_exit close([&] { std::ignore = fs::closeFile(*file); });
  fs::file_status status;
  if (fs::status(*file, status) || !fs::is_regular_file(status))
    return readStream(*file, path, largest);
  if (status.getSize() > largest)
    return refuseSize(path, largest, Twine(status.getSize()));
  auto buffer = MemoryBuffer::getOpenFile(*file, path, status.getSize());
  if (!buffer)
    return refuse(path, buffer.getError().message());
  return std::move(*buffer);
}

Input decodeText(llvm::MemoryBufferRef bytes, uint64_t largest) {
  const StringRef name = bytes.getBufferIdentifier();
  StringRef text = bytes.getBuffer();
  if (text.size() > largest)
    return refuseSize(name, largest, Twine(text.size()));
  // Windows tools save UTF-8 or UTF-16, after a byte-order mark.
  const ArrayRef<char> units(text.data(), text.size());
  std::string converted;
  if (text.size() % 2 == 0 && llvm::hasUTF16ByteOrderMark(units) &&
      llvm::convertUTF16ToUTF8String(units, converted))
    text = converted;
  text.consume_front("\xEF\xBB\xBF");
  if (const std::optional<std::string> defect = ::kvq::findTextDefect(text))
    return refuse(name, *defect);
  return MemoryBuffer::getMemBufferCopy(text, name);
}

Input decodeProgram(llvm::MemoryBufferRef bytes) {
  if (isBytecode(bytes) && bytes.getBufferSize() <= largestProgram)
    return MemoryBuffer::getMemBufferCopy(bytes.getBuffer(),
                                          bytes.getBufferIdentifier());
  return decodeText(bytes, largestProgram);
}

} // namespace mlir::kvq
