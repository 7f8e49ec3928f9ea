#include "Dispatch.h"

#include "Fault.h"

#include "llvm/Support/MathExtras.h"

#include <cstring>

using namespace llvm::amdhsa;

namespace kvq::emulator {
namespace {

constexpr uint64_t kMaxThreads = 1024;
constexpr uint32_t kMaxSegmentBytes = 1 << 20;

/// Extracts the field that `mask` covers.
unsigned field(uint32_t word, uint32_t mask) {
  return (word & mask) >> std::countr_zero(mask);
}

bool isHidden(const KernelArgument &argument) {
  return argument.kind.starts_with("hidden_");
}

/// The others are offsets and remainders, which are zero, and the addresses of
/// runtime services, which fault when null.
uint64_t hiddenValue(llvm::StringRef kind, const KvqEmulatorLaunch &launch) {
  unsigned axis = kind.back() - 'x';
  if (kind.starts_with("hidden_block_count_") && axis < 3)
    return launch.grid[axis];
  if (kind.starts_with("hidden_group_size_") && axis < 3)
    return launch.workgroup[axis];
  if (kind == "hidden_grid_dims")
    return 3;
  return kind == "hidden_dynamic_lds_size" ? launch.dynamicLdsBytes : 0;
}

} // namespace

Dispatch::Dispatch(const Chip &chip, const Kernel &kernel,
                   const KvqEmulatorLaunch &launch)
    : kernel(kernel), launch(launch) {
  const kernel_descriptor_t &descriptor = kernel.descriptor;
  uint64_t lds =
      uint64_t{descriptor.group_segment_fixed_size} + launch.dynamicLdsBytes;
  if (lds > chip.ldsBytes)
    fail("expected at most {0} bytes of LDS on {1}, got {2}", chip.ldsBytes,
         chip.name, lds);
  ldsBytes = lds;
  if (std::max(descriptor.kernarg_size, descriptor.private_segment_fixed_size) >
      kMaxSegmentBytes)
    fail("expected at most {0} bytes of arguments and of scratch, got {1} and "
         "{2}",
         kMaxSegmentBytes, descriptor.kernarg_size,
         descriptor.private_segment_fixed_size);
  checkShape();
  checkFloatMode();
  buildArguments();
  buildPacket();
  buildUserSgprs();
  buildWorkitemIds();
}

void Dispatch::checkShape() {
  uint64_t size = 1;
  for (unsigned axis = 0; axis < 3; ++axis) {
    if (launch.grid[axis] == 0 || launch.workgroup[axis] == 0)
      fail("expected a grid and a workgroup of at least 1 along axis {0}, got "
           "{1} and {2}",
           axis, launch.grid[axis], launch.workgroup[axis]);
    size = llvm::SaturatingMultiply<uint64_t>(size, launch.workgroup[axis]);
    if (axis < kernel.requiredWorkgroup.size() &&
        kernel.requiredWorkgroup[axis] != launch.workgroup[axis])
      fail("expected a workgroup of {0} along axis {1}, got {2}",
           kernel.requiredWorkgroup[axis], axis, launch.workgroup[axis]);
  }
  uint64_t limit = std::min(kMaxThreads, kernel.maxWorkgroupSize);
  if (size > limit)
    fail("expected a workgroup of at most {0} threads, got {1}", limit, size);
  threads = size;
}

void Dispatch::checkFloatMode() const {
  uint32_t word = kernel.descriptor.compute_pgm_rsrc1;
  unsigned denormals = field(word, COMPUTE_PGM_RSRC1_FLOAT_DENORM_MODE_32);
  if (field(word, COMPUTE_PGM_RSRC1_FLOAT_ROUND_MODE_32) != 0 ||
      field(word, COMPUTE_PGM_RSRC1_FLOAT_ROUND_MODE_16_64) != 0 ||
      field(word, COMPUTE_PGM_RSRC1_FLOAT_DENORM_MODE_16_64) !=
          FLOAT_DENORM_MODE_FLUSH_NONE ||
      (denormals != FLOAT_DENORM_MODE_FLUSH_NONE &&
       denormals != FLOAT_DENORM_MODE_FLUSH_SRC_DST) ||
      !(word & COMPUTE_PGM_RSRC1_GFX6_GFX11_ENABLE_DX10_CLAMP) ||
      (word & COMPUTE_PGM_RSRC1_GFX9_PLUS_FP16_OVFL))
    fail("unsupported float mode in compute_pgm_rsrc1 {0:x}: expected rounding "
         "to nearest even, f16 denormals, DX10 clamping and f16 infinities",
         word);
}

void Dispatch::buildArguments() {
  uint64_t total = kernel.descriptor.kernarg_size;
  uint64_t expected = total;
  std::vector<KernelArgument> declared;
  if (kernel.arguments) {
    declared = *kernel.arguments;
    expected = 0;
  }
  // The segment is 16-byte aligned, and LLVM widens loads within that.
  arguments.resize(llvm::alignTo(total, 16));
  for (const KernelArgument &argument : declared) {
    if (argument.offset > total || argument.bytes > total - argument.offset)
      fail("an argument at offset {0} lies beyond the descriptor's {1} bytes",
           argument.offset, total);
    if (!isHidden(argument))
      expected = std::max(expected, argument.offset + argument.bytes);
  }
  if (launch.argumentBytes < expected ||
      launch.argumentBytes > llvm::alignTo(expected, 8))
    fail("expected {0} bytes of arguments, got {1}", expected,
         launch.argumentBytes);
  std::copy_n(static_cast<const uint8_t *>(launch.arguments), expected,
              arguments.data());
  for (const KernelArgument &argument : declared) {
    if (!isHidden(argument))
      continue;
    uint64_t value = hiddenValue(argument.kind, launch);
    std::memcpy(arguments.data() + argument.offset, &value,
                std::min<uint64_t>(argument.bytes, sizeof value));
  }
}

/// Fills the size fields of an hsa_kernel_dispatch_packet_t.
void Dispatch::buildPacket() {
  auto put = [&](size_t offset, auto value) {
    std::memcpy(&packet[offset], &value, sizeof value);
  };
  put(2, uint16_t{3});
  for (size_t axis = 0; axis < 3; ++axis) {
    put(4 + 2 * axis, static_cast<uint16_t>(launch.workgroup[axis]));
    put(12 + 4 * axis, launch.grid[axis] * launch.workgroup[axis]);
  }
  put(24, kernel.descriptor.private_segment_fixed_size);
  put(28, ldsBytes);
}

void Dispatch::buildUserSgprs() {
  const kernel_descriptor_t &descriptor = kernel.descriptor;
  auto add = [&](uint32_t property, unsigned count, const void *pointer) {
    if (!(descriptor.kernel_code_properties & property))
      return;
    auto address = reinterpret_cast<uintptr_t>(pointer);
    if (pointer)
      userSgprs.insert(userSgprs.end(), {static_cast<uint32_t>(address),
                                         static_cast<uint32_t>(address >> 32)});
    else
      userSgprs.resize(userSgprs.size() + count);
  };
  add(KERNEL_CODE_PROPERTY_ENABLE_SGPR_PRIVATE_SEGMENT_BUFFER, 4, nullptr);
  add(KERNEL_CODE_PROPERTY_ENABLE_SGPR_DISPATCH_PTR, 2, packet.data());
  add(KERNEL_CODE_PROPERTY_ENABLE_SGPR_QUEUE_PTR, 2, nullptr);
  add(KERNEL_CODE_PROPERTY_ENABLE_SGPR_KERNARG_SEGMENT_PTR, 2,
      arguments.data());
  add(KERNEL_CODE_PROPERTY_ENABLE_SGPR_DISPATCH_ID, 2, nullptr);
  add(KERNEL_CODE_PROPERTY_ENABLE_SGPR_FLAT_SCRATCH_INIT, 2, nullptr);
  add(KERNEL_CODE_PROPERTY_ENABLE_SGPR_PRIVATE_SEGMENT_SIZE, 1, nullptr);

  size_t first = field(descriptor.kernarg_preload, KERNARG_PRELOAD_SPEC_OFFSET);
  size_t count = field(descriptor.kernarg_preload, KERNARG_PRELOAD_SPEC_LENGTH);
  if (4 * (first + count) > arguments.size())
    fail("the descriptor preloads arguments up to byte {0}, but has only {1}",
         4 * (first + count), descriptor.kernarg_size);
  for (size_t index = first; index < first + count; ++index) {
    uint32_t value = 0;
    std::memcpy(&value, &arguments[4 * index], sizeof value);
    userSgprs.emplace_back(value);
  }
  unsigned declared = field(descriptor.compute_pgm_rsrc2,
                            COMPUTE_PGM_RSRC2_GFX6_GFX120_USER_SGPR_COUNT);
  if (userSgprs.size() > declared)
    fail("the descriptor enables {0} user SGPRs, but counts {1}",
         userSgprs.size(), declared);
  userSgprs.resize(declared);
}

void Dispatch::buildWorkitemIds() {
  unsigned lastAxis = field(kernel.descriptor.compute_pgm_rsrc2,
                            COMPUTE_PGM_RSRC2_ENABLE_VGPR_WORKITEM_ID);
  workitemIds.resize(waves());
  for (unsigned thread = 0; thread < threads; ++thread) {
    uint32_t rest = thread;
    for (unsigned axis = 0; axis <= std::min(lastAxis, 2U); ++axis) {
      workitemIds[thread / kLanes][thread % kLanes] |=
          rest % launch.workgroup[axis] << 10 * axis;
      rest /= launch.workgroup[axis];
    }
  }
}

uint64_t Dispatch::entry() const {
  // Firmware that preloads skips the 256 bytes of code that stand in for it.
  bool preloads = field(kernel.descriptor.kernarg_preload,
                        KERNARG_PRELOAD_SPEC_LENGTH) != 0;
  return kernel.entry + (preloads ? 256 : 0);
}

void Dispatch::initialize(RegisterFile &registers,
                          const std::array<uint32_t, 3> &workgroupId,
                          unsigned wave) const {
  unsigned next = 0;
  for (const std::optional<uint32_t> &value : userSgprs) {
    if (value)
      registers.define(next, *value);
    ++next;
  }
  for (unsigned axis = 0; axis < 3; ++axis)
    if (kernel.descriptor.compute_pgm_rsrc2 &
        COMPUTE_PGM_RSRC2_ENABLE_SGPR_WORKGROUP_ID_X << axis)
      registers.define(next++, workgroupId[axis]);
  registers.define(kFirstVgpr, workitemIds[wave]);
  auto exec = llvm::maskTrailingOnes<uint64_t>(
      std::min(kLanes, threads - wave * kLanes));
  registers.define(kExec, static_cast<uint32_t>(exec));
  registers.define(kExec + 1, static_cast<uint32_t>(exec >> 32));

  registers.define(kSaturate, 0);
  uint32_t mode = kernel.descriptor.compute_pgm_rsrc1;
  registers.real.flushesF32Denormals =
      field(mode, COMPUTE_PGM_RSRC1_FLOAT_DENORM_MODE_32) ==
      FLOAT_DENORM_MODE_FLUSH_SRC_DST;
  registers.real.ieeeMode =
      mode & COMPUTE_PGM_RSRC1_GFX6_GFX11_ENABLE_IEEE_MODE;
}

} // namespace kvq::emulator
