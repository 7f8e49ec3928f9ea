#include "Overlap.h"

#include "kvq/Bundle/DType.h"

#include <algorithm>

namespace kvq::runtime {

Footprint::Footprint(const KvqTensor &tensor)
    : first(reinterpret_cast<uintptr_t>(tensor.data)), last(first - 1),
      elementBytes(bundle::dtypes[tensor.dtype].bytes) {
  last += elementBytes;
  for (size_t d = 0; d < tensor.rank; ++d) {
    if (tensor.shape[d] == 1)
      continue;
    steps[stepCount++] = {tensor.byteStrides[d], tensor.shape[d]};
    last += tensor.byteStrides[d] * (tensor.shape[d] - 1);
  }
  std::sort(steps.begin(), steps.begin() + stepCount);
}

bool Footprint::mayOverlapItself() const {
  uint64_t span = elementBytes;
  for (auto [stride, extent] : std::span(steps).first(stepCount)) {
    if (stride < span)
      return true;
    span += stride * (extent - 1);
  }
  return false;
}

bool Footprint::contains(uintptr_t address) const {
  if (address < first || address > last)
    return false;
  uint64_t offset = address - first;
  for (size_t i = stepCount; i-- > 0;)
    if (auto [stride, extent] = steps[i]; stride != 0)
      offset -= stride * std::min(offset / stride, extent - 1);
  return offset < elementBytes;
}

bool Footprint::overlaps(const Footprint &other) const {
  return contains(other.first) || contains(other.last) ||
         other.contains(first) || other.contains(last);
}

} // namespace kvq::runtime
