#include "Placement.h"

#include "kvq/Bundle/DType.h"
#include "mlir/IR/Diagnostics.h"

namespace mlir::kvq {

namespace bundle = ::kvq::bundle;

/// The bytes of one index in each dimension of a dense tensor. Where those are
/// dynamic, it gives a number that divides them.
static SmallVector<int64_t> denseStrides(const bundle::Tensor &tensor) {
  SmallVector<int64_t> strides(tensor.shape.size());
  int64_t bytes = bundle::findDType(tensor.dtype)->bytes;
  for (size_t d = strides.size(); d-- > 0;) {
    strides[d] = bytes;
    if (const auto *fixed = std::get_if<int64_t>(&tensor.shape[d]))
      bytes *= *fixed;
  }
  return strides;
}

LogicalResult checkViews(Location loc, bundle::Entry &entry) {
  for (const bundle::Tensor &tensor : entry.tensors) {
    const auto *view =
        tensor.origin ? std::get_if<bundle::View>(&*tensor.origin) : nullptr;
    if (!view)
      continue;
    bundle::Tensor &base =
        *std::ranges::find(entry.tensors, view->base, &bundle::Tensor::name);
    base.alignment = std::max(base.alignment, tensor.alignment);
    const SmallVector<int64_t> strides = denseStrides(base);
    int64_t offset = 0;
    for (auto [index, stride] : llvm::zip_equal(view->offsets, strides))
      offset += index * stride;
    if (offset % tensor.alignment != 0)
      return emitError(loc) << "expected a slice of '" << base.name
                            << "' to start at a multiple of "
                            << tensor.alignment << " bytes, but got " << offset;
    if (const int64_t stride =
            view->steps.back() * strides[view->dimensions.back()];
        tensor.shape.back() != bundle::Extent(1) && stride != strides.back())
      return emitError(loc)
             << "expected a slice of '" << base.name
             << "' to have neighbouring elements in its last dimension, but "
             << "got a stride of " << stride << " bytes";
  }
  return success();
}

void placeTemporaries(bundle::Entry &entry) {
  bundle::Formula &total = entry.scratchBytes;
  for (bundle::Tensor &tensor : entry.tensors) {
    auto *temporary = tensor.origin
                          ? std::get_if<bundle::Temporary>(&*tensor.origin)
                          : nullptr;
    if (!temporary)
      continue;
    entry.scratchAlignment = std::max(entry.scratchAlignment, tensor.alignment);
    total.constant = llvm::alignTo(total.constant, tensor.alignment);
    for (auto &[extent, factor] : total.factors)
      factor = llvm::alignTo(factor, tensor.alignment);
    temporary->offset = total;
    // Only the first extent of a kvq op's result can be dynamic.
    const int64_t rowBytes = denseStrides(tensor).front();
    if (const auto *rows = std::get_if<int64_t>(&tensor.shape.front()))
      total.constant += *rows * rowBytes;
    else
      total.factors[std::get<std::string>(tensor.shape.front())] += rowBytes;
  }
}

} // namespace mlir::kvq
