#include "LaneBuilder.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

namespace mlir::kvq::tile {

static bool isPacked(Type element) {
  unsigned bits = element.getIntOrFloatBitWidth();
  return bits == 8 || bits == 16 || bits == 24;
}

static int64_t lengthOf(Value vector) {
  return cast<VectorType>(vector.getType()).getNumElements();
}

int64_t byteWidth(Type element) { return element.getIntOrFloatBitWidth() / 8; }

VectorType laneType(int64_t count, Type element) {
  if (!isPacked(element))
    return VectorType::get(count, element);
  return VectorType::get((count * byteWidth(element) + 3) / 4,
                         IntegerType::get(element.getContext(), 32));
}

VectorType laneType(Type tile) {
  return laneType(layoutOf(tile).registerCount(), getElementTypeOrSelf(tile));
}

int64_t reducedRegister(const Layout &large, int64_t reg, const Layout &small) {
  Coordinate at = large.coordinateOf(reg);
  auto shrink = [&](Axis axis) {
    return at.along(axis) * small.extent(axis) / large.extent(axis);
  };
  return small.registerOf({shrink(Axis::Row), shrink(Axis::Column)});
}

Value LaneBuilder::threadId() {
  return arith::IndexCastUIOp::create(
      *this, getI32Type(), gpu::ThreadIdOp::create(*this, gpu::Dimension::x));
}

Value LaneBuilder::laneId() {
  return bitAnd(threadId(), kernel.target.lanes - 1);
}

Value LaneBuilder::waveId() {
  return lane::UniformOp::create(*this, div(threadId(), kernel.target.lanes));
}

Value LaneBuilder::laneSum(const Layout &layout,
                           function_ref<int64_t(Bit)> weight) {
  SmallVector<int64_t> weights =
      llvm::map_to_vector(layout.threads(), [&](Bit bit) {
        return bit.axis == Axis::None ? 0 : weight(bit);
      });
  Value sum = i32(0);
  // Lane bits whose weights double one after another are one field.
  for (size_t low = 0, high = 1; low < weights.size(); low = high++) {
    while (high < weights.size() && weights[high] == 2 * weights[high - 1])
      ++high;
    if (weights[low] == 0)
      continue;
    Value field = bitAnd(shiftRight(threadId(), low), (1 << (high - low)) - 1);
    sum = add(sum, mul(field, weights[low]));
  }
  return sum;
}

Value LaneBuilder::laneCoordinate(const Layout &layout, Axis axis) {
  return laneSum(layout, [&](Bit bit) {
    return bit.axis == axis ? int64_t{1} << bit.position : 0;
  });
}

Value LaneBuilder::spreadOverLanes(ArrayRef<uint32_t> table) {
  Value lane = laneId();
  Value entry = i32(table.back());
  for (auto [index, bits] : llvm::enumerate(table.drop_back())) {
    Value isOwner = equal(lane, index);
    entry = select(isOwner, i32(bits), entry);
  }
  return entry;
}

Value LaneBuilder::extract(Value vector, int64_t index) {
  if (auto elements = vector.getDefiningOp<vector::FromElementsOp>())
    return elements.getOperand(index);
  return vector::ExtractOp::create(*this, vector, index);
}

Value LaneBuilder::vectorOf(ValueRange elements) {
  auto type = VectorType::get(static_cast<int64_t>(elements.size()),
                              elements.front().getType());
  return vector::FromElementsOp::create(*this, type, elements);
}

Value LaneBuilder::splat(Value scalar, int64_t count) {
  return vector::BroadcastOp::create(
      *this, VectorType::get(count, scalar.getType()), scalar);
}

Value LaneBuilder::slice(Value vector, int64_t begin, int64_t count) {
  if (count == lengthOf(vector))
    return vector;
  if (auto elements = vector.getDefiningOp<vector::FromElementsOp>())
    return vectorOf(elements.getElements().slice(begin, count));
  return vector::ShuffleOp::create(
      *this, vector, vector, llvm::to_vector(llvm::seq(begin, begin + count)));
}

Value LaneBuilder::pickBytes(ArrayRef<Pick> bytes) {
  SmallVector<Value, 4> words;
  for (const Pick &byte : bytes)
    if (!llvm::is_contained(words, byte.source))
      words.push_back(byte.source);
  if (words.size() > 2) {
    Value low = pickBytes(bytes.take_front(2));
    Value high = pickBytes(bytes.drop_front(2));
    return pickBytes({{low, 0}, {low, 1}, {high, 0}, {high, 1}});
  }
  int64_t selector = 0;
  bool inPlace = true;
  for (auto [position, byte] : llvm::enumerate(bytes)) {
    int64_t index = byte.index + (byte.source == words.front() ? 0 : 4);
    inPlace &= index == static_cast<int64_t>(position);
    selector |= index << (8 * position);
  }
  if (inPlace)
    return words.front();
  return lane::PermuteBytesOp::create(*this, words.front(), words.back(),
                                      i32(selector));
}

Value LaneBuilder::gather(ArrayRef<Pick> picks, Type element) {
  DenseMap<std::pair<Value, int64_t>, Value> extracted;
  auto extractOnce = [&](Value source, int64_t index) {
    Value &result = extracted[{source, index}];
    if (!result)
      result = extract(source, index);
    return result;
  };
  SmallVector<Value> results;
  if (!isPacked(element)) {
    for (const Pick &pick : picks)
      results.push_back(extractOnce(pick.source, pick.index));
    return vectorOf(results);
  }
  int64_t width = byteWidth(element);
  SmallVector<Pick> bytes;
  for (const Pick &pick : picks)
    for (int64_t byte : llvm::seq(pick.index * width, (pick.index + 1) * width))
      bytes.push_back({extractOnce(pick.source, byte / 4), byte % 4});
  for (size_t first = 0; first < bytes.size(); first += 4)
    results.push_back(
        pickBytes(ArrayRef(bytes).drop_front(first).take_front(4)));
  return vectorOf(results);
}

Value LaneBuilder::gather(Value source, Type element, int64_t count,
                          function_ref<int64_t(int64_t)> indexOf) {
  auto indices = llvm::map_to_vector(llvm::seq(count), indexOf);
  if (!isPacked(element))
    return createOrFold<vector::ShuffleOp>(source, source, indices);
  return gather(
      llvm::map_to_vector(indices,
                          [&](int64_t index) { return Pick{source, index}; }),
      element);
}

/// Appends zeros up to a multiple of `unit` elements.
static Value padTo(LaneBuilder &b, Value vector, int64_t unit) {
  int64_t count = lengthOf(vector);
  if (count % unit == 0)
    return vector;
  return vector::ShuffleOp::create(
      b, vector, b.materialize(vector.getType(), 0),
      llvm::map_to_vector(
          llvm::seq<int64_t>(llvm::alignTo(count, unit)),
          [&](int64_t index) { return std::min(index, count); }));
}

Value LaneBuilder::unpack(Value packed, Type tile) {
  Type element = getElementTypeOrSelf(tile);
  if (!isPacked(element))
    return packed;
  int64_t width = byteWidth(element);
  int64_t count = layoutOf(tile).registerCount();
  // LLVM's scalarizer miscompiles a bitcast to or from a vector of i24.
  if (width == 3)
    return vectorOf(llvm::map_to_vector(llvm::seq(count), [&](int64_t index) {
      return resize(extract(gather(Pick{packed, index}, element), 0), element);
    }));
  auto padded = VectorType::get(lengthOf(packed) * 4 / width, element);
  return slice(createOrFold<vector::BitCastOp>(padded, packed), 0, count);
}

Value LaneBuilder::pack(Value plain) {
  Type element = getElementTypeOrSelf(plain);
  if (!isPacked(element))
    return plain;
  int64_t width = byteWidth(element);
  if (width == 3)
    return gather(
        llvm::map_to_vector(llvm::seq(lengthOf(plain)),
                            [&](int64_t index) {
                              return Pick{vectorOf(
                                  resize(extract(plain, index), getI32Type()))};
                            }),
        element);
  return createOrFold<vector::BitCastOp>(laneType(lengthOf(plain), element),
                                         padTo(*this, plain, 4 / width));
}

Value LaneBuilder::pin(Value vector) {
  Value words = reinterpret(vector, getI32Type());
  SmallVector<Value> pinned;
  for (int64_t index : llvm::seq(lengthOf(vector)))
    pinned.push_back(lane::PinOp::create(*this, extract(words, index)));
  return reinterpret(vectorOf(pinned), getElementTypeOrSelf(vector));
}

Value LaneBuilder::exchange(Value vector, int64_t mask) {
  Value words = reinterpret(vector, getI32Type());
  SmallVector<Value> results;
  for (int64_t index : llvm::seq(lengthOf(vector)))
    results.push_back(
        lane::ExchangeOp::create(*this, extract(words, index), mask));
  return reinterpret(vectorOf(results), getElementTypeOrSelf(vector));
}

Value LaneBuilder::combine(Combiner combiner, Value a, Value b) {
  if (combiner == Combiner::Sum)
    return add(a, b);
  return combiner == Combiner::Min ? min(a, b) : max(a, b);
}

Value LaneBuilder::broadcast(Value small, const Layout &from, const Layout &to,
                             Type element) {
  // Packed arithmetic reads one half of a register twice at no cost.
  if (element.isF16() && from.registerCount() == 1) {
    Value halves =
        vector::BitCastOp::create(*this, VectorType::get(2, element), small);
    return pack(splat(extract(halves, 0), to.registerCount()));
  }
  return gather(small, element, to.registerCount(),
                [&](int64_t reg) { return reducedRegister(to, reg, from); });
}

Value LaneBuilder::reduceRegisters(Combiner combiner, Value vector,
                                   const Layout &from, const Layout &to) {
  SmallVector<Value> results(to.registerCount());
  for (int64_t reg : llvm::seq(from.registerCount())) {
    Value &result = results[reducedRegister(from, reg, to)];
    Value element = extract(vector, reg);
    result = result ? combine(combiner, result, element) : element;
  }
  return vectorOf(results);
}

Value LaneBuilder::reduceLanes(Combiner combiner, Value vector,
                               const Layout &from, const Layout &to) {
  auto isReduced = [](Bit before, Bit after) {
    return before.axis != after.axis;
  };
  if (kernel.target.addsUpLanes && combiner == Combiner::Sum &&
      vector.getType() == laneType(1, getI32Type()) &&
      std::ranges::equal(from.lanes, to.lanes, isReduced))
    return splat(lane::TotalOp::create(*this, extract(vector, 0)), 1);
  for (auto [index, before, after] : llvm::enumerate(from.lanes, to.lanes))
    if (isReduced(before, after))
      vector = combine(combiner, vector, exchange(vector, int64_t{1} << index));
  return vector;
}

Value LaneBuilder::offsetBy(Value pointer, Operand bytes) {
  return LLVM::GEPOp::create(*this, pointer.getType(), getI8Type(), pointer,
                             ValueRange(materialize(getI32Type(), bytes)));
}

Value LaneBuilder::ldsAddress(StringRef global) {
  return LLVM::AddressOfOp::create(
      *this, LLVM::LLVMPointerType::get(getContext(), ldsAddressSpace), global);
}

Value LaneBuilder::addressOf(Value pointer) {
  bool isLds =
      cast<LLVM::LLVMPointerType>(pointer.getType()).getAddressSpace() ==
      ldsAddressSpace;
  return LLVM::PtrToIntOp::create(*this, getIntegerType(isLds ? 32 : 64),
                                  pointer);
}

Value LaneBuilder::loadRun(Value pointer, int64_t count, Type element,
                           int64_t alignment) {
  int64_t bytes = count * byteWidth(element);
  alignment = std::gcd(alignment, bytes);
  if (bytes % 4 == 0)
    return LLVM::LoadOp::create(*this, laneType(count, element), pointer,
                                alignment);
  SmallVector<Value> words;
  for (int64_t first = 0; first < bytes; first += 4) {
    Type piece = getIntegerType(8 * std::min<int64_t>(bytes - first, 4));
    words.push_back(resize(
        LLVM::LoadOp::create(*this, piece,
                             first == 0 ? pointer : offsetBy(pointer, first),
                             alignment),
        getI32Type()));
  }
  return vectorOf(words);
}

void LaneBuilder::storeRun(Value run, Value pointer, int64_t count,
                           Type element, int64_t alignment) {
  int64_t bytes = count * byteWidth(element);
  alignment = std::gcd(alignment, bytes);
  if (bytes % 4 == 0) {
    LLVM::StoreOp::create(*this, run, pointer, alignment);
    return;
  }
  // Asked for the low byte of a register that holds an f16, ptxas converts the
  // number to an integer. From a word it takes the bits.
  bool needsWord = !kernel.target.unalignedAccess && alignment == 1 &&
                   byteWidth(element) == 2;
  for (int64_t first = 0; first < bytes; first += 4) {
    Type piece = getIntegerType(8 * std::min<int64_t>(bytes - first, 4));
    Value word = extract(run, first / 4);
    if (needsWord)
      word = lane::PinOp::create(*this, word);
    LLVM::StoreOp::create(*this, resize(word, piece),
                          first == 0 ? pointer : offsetBy(pointer, first),
                          alignment);
  }
}

} // namespace mlir::kvq::tile
