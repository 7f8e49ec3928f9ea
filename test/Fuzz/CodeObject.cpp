// The emulator's loader: every instruction of what loads must decode or be
// refused, and each kernel must end or fault.

#include "CodeObject.h"
#include "Fault.h"
#include "Fuzz.h"
#include "Launch.h"

#include <cstdlib>

using namespace kvq::emulator;

template <typename Body>
static bool succeeds(const Body &body) {
  try {
    body();
    return true;
  } catch (const Fault &) {
    return false;
  }
}

static uint32_t countArgumentBytes(const Kernel &kernel) {
  if (!kernel.arguments)
    return kernel.descriptor.kernarg_size;
  uint32_t bytes = 0;
  for (const KernelArgument &argument : *kernel.arguments)
    if (!argument.kind.starts_with("hidden_"))
      bytes = std::max<uint32_t>(bytes, argument.offset + argument.bytes);
  return bytes;
}

/// One workgroup, with a pointer to one buffer in every argument.
static void launch(CodeObject &object, Program &program, const Kernel &kernel) {
  std::vector<char> memory(1 << 16);
  const KvqEmulatorBuffer buffer = {"memory", memory.data(), memory.size(), 1};
  const std::vector<char *> arguments(128, memory.data());
  const std::vector<uint64_t> &required = kernel.requiredWorkgroup;
  runLaunch(
      object, program,
      {.kernel = kernel.name.c_str(),
       .grid = {1, 1, 1},
       .workgroup = {required.empty() ? 64 : static_cast<uint32_t>(required[0]),
                     1, 1},
       .arguments = static_cast<const void *>(arguments.data()),
       .argumentBytes = std::min<size_t>(countArgumentBytes(kernel),
                                         arguments.size() * sizeof(char *)),
       .buffers = &buffer,
       .bufferCount = 1});
}

bool kvq::fuzzing::fuzz(std::string_view input) {
  setenv("KVQ_EMULATOR_STEP_LIMIT", "300", /*replace=*/1);
  return succeeds([&] {
    CodeObject object(input);
    Program program(object);
    if (object.kernels.empty())
      return;
    for (size_t i = 0; i < program.instructions.size(); ++i)
      succeeds([&] { program.prepare(i, object.kernels.begin()->second); });
    for (const auto &named : object.kernels)
      succeeds([&] { launch(object, program, named.second); });
  });
}
