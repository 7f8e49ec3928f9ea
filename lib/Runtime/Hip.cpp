// What is particular to HIP.

#include "Error.h"
#include "Gpu.h"

namespace kvq::runtime {
namespace {

class Hip final : public Gpu {
public:
  Hip(const std::string &chip, std::string codeObject)
      : Gpu(Vendor::Amd, "KVQ_HIP_LIBRARY",
            {"libamdhip64.so.7", "libamdhip64.so.6",
             "/opt/rocm/lib/libamdhip64.so", "libamdhip64.so"}) {
#define KVQ_BIND(name, symbol, type) library.bind(name, #symbol);
    KVQ_HIP_FUNCTIONS(KVQ_BIND)
#undef KVQ_BIND
    load(chip, std::move(codeObject));
  }

private:
  const char *describeError(int result) const override {
    return errorString(result);
  }

  int selectDevice() override {
    int device = 0;
    check(currentDevice(&device), "find a GPU", KVQ_ERROR_UNAVAILABLE);
    return device;
  }

  /// Searches for gcnArchName, such as "gfx942:sramecc+:xnack-", because its
  /// offset depends on the release.
  std::string chipOf(int device) const override {
    std::string properties(driver::hipPropertiesCapacity, '\0');
    check(deviceProperties(properties.data(), device),
          "read the GPU's properties", KVQ_ERROR_UNAVAILABLE);
    size_t begin = properties.find("gfx", driver::hipProductNameBytes);
    if (begin == std::string::npos)
      fail(KVQ_ERROR_UNAVAILABLE, "HIP names no chip for device ", device);
    std::string target = properties.c_str() + begin;
    return target.substr(0, target.find(':'));
  }

  KVQ_HIP_FUNCTIONS(KVQ_DECLARE_FUNCTION)
};

} // namespace

std::unique_ptr<Backend> openHip(const std::string &chip,
                                 std::string codeObject) {
  return std::make_unique<Hip>(chip, std::move(codeObject));
}

} // namespace kvq::runtime
