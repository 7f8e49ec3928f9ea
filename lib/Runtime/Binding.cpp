#include "Binding.h"

#include "kvq/Bundle/DType.h"
#include "kvq/Support/Limits.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kvq::runtime {

using bundle::Argument;

static int64_t multiplyAdd(int64_t left, int64_t right, int64_t addend = 0) {
  int64_t result = 0;
  if (__builtin_mul_overflow(left, right, &result) ||
      __builtin_add_overflow(result, addend, &result))
    fail(KVQ_ERROR_ARGUMENT, "a size of ", left, " * ", right, " + ", addend,
         " does not fit in 64 bits");
  return result;
}

static std::string describe(const std::vector<bundle::Extent> &shape) {
  std::ostringstream text;
  for (const bundle::Extent &extent : shape) {
    text << (&extent == shape.data() ? "" : ", ");
    std::visit([&](const auto &value) { text << value; }, extent);
  }
  return "[" + text.str() + "]";
}

static std::string describeShape(const KvqTensor &tensor) {
  return describe({tensor.shape, tensor.shape + tensor.rank});
}

static bool isEmpty(const KvqTensor &tensor) {
  return std::count(tensor.shape, tensor.shape + tensor.rank, 0) != 0;
}

Binding::Binding(const EntryPlan &plan, std::span<const KvqTensor> given)
    : plan(plan), entry(plan.entry),
      derived(entry.tensors.size() - plan.suppliedCount, &arena),
      tensors(entry.tensors.size() + 1, &arena),
      buffers(entry.tensors.size() + 1, &arena) {
  for (const KvqTensor &candidate : given) {
    const auto found = candidate.name ? plan.tensorNumbers.find(candidate.name)
                                      : plan.tensorNumbers.end();
    if (found != plan.tensorNumbers.end() &&
        found->second < plan.suppliedCount &&
        std::exchange(tensors[found->second].supplied, &candidate))
      refuse(found->second, "given twice");
  }
  tensors.back().supplied = &scratchTensor;
  for (size_t i = 0; i < entry.tensors.size(); ++i) {
    if (i >= plan.suppliedCount)
      describeDerived(i);
    if (!tensors[i].supplied)
      refuse(i, "missing; expected ", entry.tensors[i].dtype, " ",
             describe(entry.tensors[i].shape));
    checkFormat(i);
    checkType(i);
    checkExtents(i);
  }
  for (size_t i = 0; i < entry.tensors.size(); ++i) {
    checkQueryStarts(i);
    if (const auto &indices = entry.tensors[i].indices)
      for (const bundle::PagedRead &read : indices->pagedReads)
        checkSpans(i, read);
  }
}

/// It is dense, and has no memory yet.
void Binding::describeDerived(size_t tensor) {
  const std::vector<bundle::Extent> &shape = entry.tensors[tensor].shape;
  KvqTensor &made = derived[tensor - plan.suppliedCount];
  made = {.dtype = plan.tensors[tensor].dtype, .rank = shape.size()};
  int64_t stride = bundle::dtypes[made.dtype].bytes;
  for (size_t d = made.rank; d-- > 0;) {
    made.shape[d] = valueOf(shape[d]);
    made.byteStrides[d] = stride;
    stride = multiplyAdd(stride, made.shape[d]);
  }
  tensors[tensor].supplied = &made;
}

bool Binding::locate(size_t tensor) {
  const auto &origin = entry.tensors[tensor].origin;
  if (!origin)
    return true;
  KvqTensor &made = derived[tensor - plan.suppliedCount];
  auto place = [&](void *start, int64_t offset) {
    made.data = start ? static_cast<char *>(start) + offset : nullptr;
    return true;
  };
  if (const auto *view = std::get_if<bundle::View>(&*origin)) {
    const size_t base = indexOf(view->base);
    const auto &strides = tensors[base].strides;
    int64_t offset = 0;
    for (size_t d = 0; d < view->offsets.size(); ++d)
      offset = multiplyAdd(view->offsets[d], strides[d], offset);
    for (size_t d = 0; d < made.rank; ++d)
      made.byteStrides[d] =
          multiplyAdd(view->steps[d], strides[view->dimensions[d]]);
    return tensors[base].isBound && place(supplied(base).data, offset);
  }
  const auto *temporary = std::get_if<bundle::Temporary>(&*origin);
  if (temporary && !hasScratch)
    return false;
  const uint64_t offset = temporary ? evaluate(temporary->offset) : 0;
  const uint64_t room = temporary
                            ? scratchBytes()
                            : std::get<bundle::Constant>(*origin).bytes.size();
  const uint64_t end = offset + multiplyAdd(made.shape[0], made.byteStrides[0]);
  if (end > room)
    fail(KVQ_ERROR_BUNDLE, "entry '", entry.name, "': expected '",
         entry.tensors[tensor].name, "' to end within ", room, " bytes, got ",
         end);
  return place(temporary ? scratchTensor.data : plan.tensors[tensor].constant,
               static_cast<int64_t>(offset));
}

void Binding::checkFormat(size_t tensor) const {
  const auto &cache = entry.tensors[tensor].cache;
  const KvqTensor &actual = supplied(tensor);
  if (!cache)
    return;
  if (actual.preset && cache->preset != actual.preset)
    refuse(tensor, "expected the format ",
           cache->preset.empty() ? shortened(cache->format) : cache->preset,
           ", got ", actual.preset);
  if (actual.layout && cache->layout != actual.layout)
    refuse(tensor, "expected the layout ", cache->layout, ", got ",
           actual.layout);
}

void Binding::checkType(size_t tensor) const {
  const bundle::Tensor &expected = entry.tensors[tensor];
  const KvqTensor &actual = supplied(tensor);
  const auto dtype = static_cast<size_t>(actual.dtype);
  if (actual.dtype != plan.tensors[tensor].dtype)
    refuse(tensor, "expected dtype ", expected.dtype, ", got ",
           dtype < bundle::dtypes.size() ? bundle::dtypes[dtype].name
                                         : "an unknown dtype");
  if (actual.rank != expected.shape.size())
    refuse(tensor, "expected shape ", describe(expected.shape), ", got rank ",
           actual.rank);
}

void Binding::checkExtents(size_t tensor) const {
  const bundle::Tensor &expected = entry.tensors[tensor];
  const KvqTensor &actual = supplied(tensor);
  for (size_t d = 0; d < actual.rank; ++d) {
    int64_t extent = actual.shape[d];
    if (extent < 0 || extent > limits::extent)
      refuse(tensor, "expected an extent from 0 to ", limits::extent,
             " in dimension ", d, ", got ", extent);
    if (const auto *name = std::get_if<std::string>(&expected.shape[d])) {
      Dimension first = plan.tensors[tensor].firstUses[d];
      if (extent != extentOf(first))
        refuse(tensor, "expected ", *name, " = ", extentOf(first),
               " in dimension ", d, ", as in '",
               entry.tensors[first.tensor].name, "', got ", extent);
    } else if (extent != std::get<int64_t>(expected.shape[d])) {
      refuse(tensor, "expected shape ", describe(expected.shape),
             expected.cache ? " for " + shortened(expected.cache->format) : "",
             ", got ", describeShape(actual));
    }
  }
  // Kernels may redirect an index that is out of range to a block that exists.
  if (expected.cache && isEmpty(actual))
    refuse(tensor, "expected at least one block, got shape ",
           describeShape(actual));
}

void Binding::checkQueryStarts(size_t tensor) const {
  const auto &starts = entry.tensors[tensor].queryStarts;
  if (!starts)
    return;
  const auto *name = std::get_if<std::string>(&starts->sequences);
  int64_t sequences = valueOf(starts->sequences);
  int64_t extent = extentOf({tensor, 0});
  if (extent - 1 != sequences)
    refuse(tensor, "expected ", name ? *name : "sequences",
           " + 1 = ", static_cast<uint64_t>(sequences) + 1,
           " in dimension 0, got ", extent);
}

/// The lengths are on the device, so the table's shape stands for them.
void Binding::checkSpans(size_t cache, const bundle::PagedRead &read) const {
  size_t table = indexOf(read.blockTable);
  int64_t width = extentOf({table, 1});
  int64_t blockSize = extentOf({cache, 1});
  int64_t tokens = multiplyAdd(width, blockSize);
  if (tokens > limits::sequence)
    refuse(table, "expected rows that span at most ", limits::sequence,
           " tokens, got ", width, " blocks of ", blockSize);
  int64_t rows = read.queryRows ? valueOf(*read.queryRows) : 0;
  int64_t segments = extentOf({table, 0}) + rows / limits::segmentRows;
  tokens = multiplyAdd(read.rawChunk ? 1 : 0, rows, tokens);
  if (multiplyAdd(segments, tokens) > limits::attendedTokens)
    refuse(table, "expected all segments together to span at most ",
           limits::attendedTokens, " tokens, got ", segments, " segments of ",
           tokens, "; use a narrower table or a smaller batch");
}

int64_t Binding::extentOf(Dimension dimension) const {
  return tensors[dimension.tensor].supplied->shape[dimension.index];
}

int64_t Binding::valueOf(const bundle::Extent &extent) const {
  const auto *name = std::get_if<std::string>(&extent);
  return name ? extentOf(plan.firstUses.at(*name)) : std::get<int64_t>(extent);
}

uint64_t Binding::evaluate(const bundle::Formula &formula) const {
  int64_t sum = formula.constant;
  for (const auto &[name, factor] : formula.factors)
    sum = multiplyAdd(factor, extentOf(plan.firstUses.at(name)), sum);
  return sum <= 0 ? 0 : (sum - 1) / formula.divisor + 1;
}

void Binding::bindStrides(size_t tensor) {
  const bundle::Tensor &expected = entry.tensors[tensor];
  const KvqTensor &actual = supplied(tensor);

  int64_t dense = bundle::dtypes[actual.dtype].bytes;
  int64_t span = dense;
  for (size_t d = actual.rank; d-- > 0;) {
    bool meaningless = actual.shape[d] == 1 || isEmpty(actual);
    int64_t stride = actual.byteStrides[d];
    if (plan.tensors[tensor].strideIsArgument[d]) {
      int64_t alignment = d > 0 && expected.innerAlignment
                              ? *expected.innerAlignment
                              : expected.alignment;
      if (meaningless)
        stride =
            std::min(span + alignment - 1, limits::byteStride) & -alignment;
      if (stride < 0 || stride > limits::byteStride || stride % alignment != 0)
        refuse(tensor, "expected a stride from 0 to ", limits::byteStride,
               " bytes and a multiple of ", alignment, " in dimension ", d,
               ", got ", stride);
    } else if (meaningless) {
      stride = dense;
    } else if (stride != dense) {
      refuse(tensor, "expected the dense stride of ", dense,
             " bytes in dimension ", d, ", got ", stride);
    }
    tensors[tensor].strides[d] = stride;
    dense = multiplyAdd(stride, actual.shape[d]);
    span = multiplyAdd(stride, std::max<int64_t>(actual.shape[d] - 1, 0), span);
  }
  buffers[tensor].bytes = isEmpty(actual) ? 0 : span;
}

void Binding::bindPointer(size_t tensor) {
  const bundle::Tensor &expected = entry.tensors[tensor];
  const KvqTensor &actual = supplied(tensor);
  KvqEmulatorBuffer &buffer = buffers[tensor];
  buffer.name = expected.name.c_str();
  buffer.data = actual.data;
  buffer.writable = expected.access != bundle::Access::Read;
  if (isEmpty(actual))
    return;
  if (!actual.data ||
      reinterpret_cast<uintptr_t>(actual.data) % expected.alignment != 0)
    refuse(tensor, "expected a pointer aligned to ", expected.alignment,
           " bytes, got ", actual.data);
  if (buffer.writable && Footprint(actual).mayOverlapItself())
    refuse(tensor, "it is written, but with shape ", describeShape(actual),
           " the byte strides ",
           describe({actual.byteStrides, actual.byteStrides + actual.rank}),
           " overlap");
  if (const auto label = expected.cache ? findLabel(actual.data) : nullptr)
    plan.checkLabel(tensor, *label);
}

void Binding::bindTensors() {
  for (size_t i = 0; i < entry.tensors.size(); ++i) {
    if (tensors[i].isBound || !locate(i))
      continue;
    bindStrides(i);
    bindPointer(i);
    tensors[i].isBound = true;
  }
}

void Binding::bindMemory(void *scratch, uint64_t scratchCapacity) {
  bindTensors();
  uint64_t needed = scratchBytes();
  if (scratchCapacity < needed)
    fail(KVQ_ERROR_ARGUMENT, "entry '", entry.name, "': expected ", needed,
         " bytes of scratch, got ", scratchCapacity);
  if (needed != 0 &&
      (!scratch ||
       reinterpret_cast<uintptr_t>(scratch) % entry.scratchAlignment != 0))
    fail(KVQ_ERROR_ARGUMENT, "entry '", entry.name,
         "': expected scratch aligned to ", entry.scratchAlignment,
         " bytes, got ", scratch);
  buffers.back() = {"scratch", scratch, needed, 1};
  scratchTensor.data = scratch;
  scratchTensor.shape[0] = static_cast<int64_t>(needed);
  hasScratch = true;
  if (!derived.empty())
    bindTensors();
}

std::pmr::vector<KernelCall> Binding::prepare() {
  std::pmr::vector<KernelCall> calls(entry.launches.size(), &arena);
  for (size_t launch = 0; launch < calls.size(); ++launch)
    calls[launch] = prepare(launch);
  return calls;
}

KernelCall Binding::prepare(size_t index) {
  const bundle::Launch &launch = entry.launches[index];
  void *arguments = arena.allocate(launch.arguments.size() * sizeof(void *));
  KernelCall call{.launch = &launch,
                  .arguments = static_cast<char *>(arguments),
                  .buffers = buffers};
  for (size_t axis = 0; axis < 3; ++axis) {
    uint64_t workgroups = evaluate(launch.grid[axis]);
    // A dispatch counts its work-items in 32 bits.
    uint64_t limit = limits::workItems / launch.workgroup[axis];
    if (workgroups > limit)
      fail(KVQ_ERROR_ARGUMENT, "kernel '", launch.kernel,
           "': expected at most ", limit, " workgroups on axis ", axis,
           ", got ", workgroups);
    call.grid[axis] = workgroups;
    call.workgroup[axis] = launch.workgroup[axis];
  }

  auto append = [&](auto value) {
    std::memcpy(&call.arguments[call.argumentBytes], &value, sizeof value);
    call.argumentBytes += sizeof value;
  };
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const Argument &argument = launch.arguments[i];
    const size_t tensor = plan.argumentTensors[index][i];
    switch (argument.kind) {
    case Argument::Kind::Pointer:
    case Argument::Kind::Scratch:
      append(reinterpret_cast<uintptr_t>(buffers[tensor].data));
      ++call.pointerCount;
      break;
    case Argument::Kind::Extent:
      append(static_cast<uint32_t>(
          tensors[tensor].supplied->shape[argument.dimension]));
      break;
    case Argument::Kind::ByteStride:
      append(
          static_cast<uint32_t>(tensors[tensor].strides[argument.dimension]));
      break;
    }
  }
  return call;
}

} // namespace kvq::runtime
