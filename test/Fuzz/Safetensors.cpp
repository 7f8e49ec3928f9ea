// A safetensors file: each tensor that is read must be bytes of that file.

#include "Safetensors.h"
#include "Fuzz.h"

bool kvq::fuzzing::fuzz(std::string_view input) {
  try {
    const run::SafetensorsReader reader(asFile(input));
    for (const std::string &name : reader.names()) {
      const run::HostTensor tensor = reader.read(name);
      const std::span<const char> bytes = tensor.memory.bytes();
      require(bytes.size() == tensor.denseBytes() &&
                  input.find({bytes.data(), bytes.size()}) != input.npos,
              "a tensor has its shape's bytes, from the file");
    }
    const char *preset = reader.metadata("preset");
    require(!preset || std::string_view(preset).size() < input.size(),
            "metadata comes from the file");
    return true;
  } catch (const std::runtime_error &) {
    return false;
  }
}
