#include "Opcodes/VectorUnit.h"

#include "Fault.h"
#include "Opcodes/Dpp.h"

namespace kvq::emulator {
namespace {

/// A run of bits in a dword.
struct Field {
  unsigned shift = 0;
  unsigned width = 32;

  u32 mask() const { return ~0U >> (32 - width) << shift; }
};

Field halfField(bool high) { return {high ? 16U : 0U, 16}; }

Field takeSdwaField(Syntax &syntax, const std::string &modifier) {
  std::string name = syntax.take(modifier).value_or("DWORD");
  if (name == "DWORD")
    return {};
  unsigned width = name.starts_with("BYTE_") ? 8 : 16;
  return {width * (name.back() - '0'), width};
}

template <typename Function>
void transform(Row &to, const Row &from, Function function) {
  Row result;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    result[lane] = function(from[lane]);
  to = result;
}

/// A NaN clamps to zero.
template <typename T>
T toUnit(T value) {
  return value > 0 ? std::min<T>(value, 1) : 0;
}

u32 flushBits(u32 bits) { return bitsOf(flushDenormal(asF32(bits))); }

struct Source {
  Source(const Operand &operand, Type type)
      : type(type), id(operand.id), isVector(operand.isVector()),
        signExtend(operand.signExtend) {
    if (!isVector)
      uniform = Uniform(operand, type);
    u32 sign = is16Bit(type) ? 0x8000 : 0x80000000;
    clearedBits = operand.absolute ? sign : 0;
    flippedBits = operand.negate ? sign : 0;
  }

  /// Points `low` and `high` at the lanes' values, using `spare` if need be.
  void load(const State &state, const Row *&low, const Row *&high,
            std::array<Row, 2> &spare) const;
  void modify(const State &state, const Row *&low, const Row *&high,
              std::array<Row, 2> &spare) const;

  Type type;
  unsigned id;
  bool isVector;
  bool signExtend;
  Uniform uniform;
  Field field;
  /// Takes the second register of a pair, for packed f32.
  bool secondDword = false;
  bool widensF16 = false;
  u32 clearedBits;
  u32 flippedBits;
};

void Source::load(const State &state, const Row *&low, const Row *&high,
                  std::array<Row, 2> &spare) const {
  if (isVector) {
    low = &state.row(id + secondDword);
    high = low + 1;
    return;
  }
  low = spare.data();
  high = &spare[1];
  u64 bits = uniform.read(state);
  if (type == Type::Flag) {
    for (unsigned lane = 0; lane < kLanes; ++lane)
      spare[0][lane] = hasLane(bits, lane);
    return;
  }
  spare[0].fill(static_cast<u32>(secondDword ? bits >> 32 : bits));
  if (is64Bit(type))
    spare[1].fill(static_cast<u32>(bits >> 32));
}

void Source::modify(const State &state, const Row *&low, const Row *&high,
                    std::array<Row, 2> &spare) const {
  auto update = [&](auto function) {
    transform(spare[0], *low, function);
    low = spare.data();
  };
  unsigned unused = 32 - field.width;
  unsigned above = unused - field.shift;
  if (unused != 0 && signExtend)
    update([=](u32 bits) { return static_cast<i32>(bits << above) >> unused; });
  else if (unused != 0)
    update([=](u32 bits) { return bits << above >> unused; });
  if (clearedBits | flippedBits) {
    auto applySign = [keep = ~clearedBits, flip = flippedBits](u32 bits) {
      return (bits & keep) ^ flip;
    };
    if (is64Bit(type)) {
      transform(spare[1], *high, applySign);
      high = &spare[1];
    } else {
      update(applySign);
    }
  }
  if (widensF16)
    update([](u32 bits) { return bitsOf(asF16(bits)); });
  else if (type == Type::F32 && state.flushesF32Denormals)
    update(flushBits);
}

/// One run of the lane loop. A packed instruction has two.
using Pass = std::vector<Source>;

class VectorOperation {
public:
  VectorOperation(const Signature &signature, LaneLoop loop, unsigned traits,
                  Syntax &syntax, Instruction &instruction);
  void operator()(State &state) const;

private:
  /// What becomes of the destination's bits outside `field`.
  enum class Rest : uint8_t { Zero, SignExtend, Preserve };

  std::vector<Operand> takeOperands(unsigned traits, Syntax &syntax,
                                    Instruction &instruction);
  void bindPacked(const std::vector<Operand> &operands, Syntax &syntax,
                  Instruction &instruction);
  void bindMixed(Syntax &syntax, const std::vector<Operand> &operands,
                 bool writesHighHalf);
  void bindSdwa(Syntax &syntax);
  void bindOpSel(Syntax &syntax, size_t writtenSources);
  void takeOutputModifiers(Syntax &syntax);

  bool producesF16() const {
    return signature.result == Type::F16 || signature.result == Type::F16Pair;
  }
  void run(const Pass &pass, const State &state, LaneResults &results) const;
  void finishFloats(const State &state, LaneResults &results) const;
  void place(Row &values, const Row &old) const;

  Signature signature;
  LaneLoop loop;
  std::vector<Pass> passes;
  std::optional<Dpp> dpp;
  Operand destination;
  Operand flagDestination;
  Field field;
  Rest rest = Rest::Zero;
  bool clamp = false;
  f32 outputScale = 1;
};

VectorOperation::VectorOperation(const Signature &signature, LaneLoop loop,
                                 unsigned traits, Syntax &syntax,
                                 Instruction &instruction)
    : signature(signature), loop(loop) {
  std::vector<Operand> operands = takeOperands(traits, syntax, instruction);
  takeOutputModifiers(syntax);
  if (producesF16())
    instruction.addRead(Operand::registers(kSaturate, 1));
  if (traits & Packed) {
    bindPacked(operands, syntax, instruction);
    return;
  }
  Pass &pass = passes.emplace_back();
  for (auto [operand, type] : llvm::zip(operands, signature.sources)) {
    pass.emplace_back(operand, type);
    instruction.addRead(operand);
  }
  if (traits & Mixed)
    bindMixed(syntax, operands, traits & WritesHighHalf);
  else if (syntax.suffix == "_sdwa")
    bindSdwa(syntax);
  else if (syntax.suffix == "_dpp")
    dpp.emplace(syntax);
  else if (!(traits & TakesOpSel))
    bindOpSel(syntax, syntax.operands.size() - 1);
}

std::vector<Operand> VectorOperation::takeOperands(unsigned traits,
                                                   Syntax &syntax,
                                                   Instruction &instruction) {
  unsigned next = 0;
  if (signature.result != Type::None) {
    destination = syntax.operand(next++);
    if (!destination.isVector())
      fail("unknown operand '{0}'", destination.text);
  }
  if (signature.writesFlag) {
    flagDestination = syntax.operand(next++);
    if (flagDestination.count != 2 || flagDestination.isVector())
      fail("unknown operand '{0}'", flagDestination.text);
  }
  instruction.addWrite(destination);
  instruction.addWrite(flagDestination);

  std::vector<Operand> operands(syntax.operands.begin() + next,
                                syntax.operands.end());
  if (traits & ReadsDestination)
    operands.push_back(destination);
  if (traits & ReadsVcc)
    operands.push_back(Operand::registers(kVcc, 2));
  if (traits & TakesOpSel)
    operands.push_back(
        Operand::constant(syntax.takeList("op_sel").value_or(0)));
  if (traits & TakesTruthTable)
    operands.push_back(
        Operand::constant(syntax.takeInteger("bitop3").value_or(0)));
  if (traits & ReadsSaturate)
    operands.push_back(Operand::registers(kSaturate, 1));
  if (operands.size() != signature.sourceCount)
    fail("expected {0} sources, got {1}", signature.sourceCount,
         operands.size());
  return operands;
}

void VectorOperation::takeOutputModifiers(Syntax &syntax) {
  Type type = signature.result;
  if (signature.saturates || type == Type::F16 || type == Type::F32 ||
      type == Type::F64)
    clamp = syntax.takeFlag("clamp");
  if (type == Type::F32)
    outputScale = static_cast<f32>(syntax.takeInteger("mul").value_or(1)) /
                  static_cast<f32>(syntax.takeInteger("div").value_or(1));
}

void VectorOperation::bindPacked(const std::vector<Operand> &operands,
                                 Syntax &syntax, Instruction &instruction) {
  for (bool high : {false, true}) {
    unsigned selects = high ? syntax.takeList("op_sel_hi").value_or(~0U)
                            : syntax.takeList("op_sel").value_or(0);
    unsigned negates = syntax.takeList(high ? "neg_hi" : "neg_lo").value_or(0);
    Pass &pass = passes.emplace_back();
    for (unsigned index = 0; index < operands.size(); ++index) {
      Operand operand = operands[index];
      Type type = signature.sources[index];
      bool second = selects >> index & 1;
      operand.negate = negates >> index & 1;
      if (operand.negate && type == Type::Int16)
        fail("unknown modifier: negation of an integer");
      Source &source = pass.emplace_back(operand, type);
      if (is16Bit(type)) {
        source.field = halfField(second);
      } else {
        // Only the selected register of the pair is read.
        source.secondDword = second;
        operand.id += second;
        operand.count = std::min(operand.count, 1U);
      }
      instruction.addRead(operand);
    }
  }
}

void VectorOperation::bindMixed(Syntax &syntax,
                                const std::vector<Operand> &operands,
                                bool writesHighHalf) {
  unsigned highHalves = syntax.takeList("op_sel").value_or(0);
  unsigned halves = syntax.takeList("op_sel_hi").value_or(0);
  for (unsigned index = 0; index < operands.size(); ++index) {
    if (!(halves >> index & 1))
      continue;
    Source &source = passes[0][index] = Source(operands[index], Type::F16);
    source.field = halfField(highHalves >> index & 1);
    source.widensF16 = true;
  }
  if (is16Bit(signature.result)) {
    field = halfField(writesHighHalf);
    rest = Rest::Preserve;
  }
}

void VectorOperation::bindSdwa(Syntax &syntax) {
  passes[0][0].field = takeSdwaField(syntax, "src0_sel");
  if (passes[0].size() > 1)
    passes[0][1].field = takeSdwaField(syntax, "src1_sel");
  field = takeSdwaField(syntax, "dst_sel");
  std::optional<std::string> unused = syntax.take("dst_unused");
  if (unused == "UNUSED_PRESERVE")
    rest = Rest::Preserve;
  else if (unused == "UNUSED_SEXT")
    rest = Rest::SignExtend;
}

void VectorOperation::bindOpSel(Syntax &syntax, size_t writtenSources) {
  unsigned selects = syntax.takeList("op_sel").value_or(0);
  for (unsigned index = 0; index < passes[0].size(); ++index) {
    Source &source = passes[0][index];
    if (index < writtenSources && is16Bit(source.type) &&
        (selects >> index & 1)) {
      source.field = halfField(true);
      selects ^= 1U << index;
    }
  }
  // A 16-bit result clears the other half, unless its opcode is VOP3 only.
  if (is16Bit(signature.result) && syntax.suffix.empty()) {
    field = halfField(selects >> writtenSources & 1);
    rest = Rest::Preserve;
    selects &= ~(1U << writtenSources);
  }
  if (selects != 0)
    fail("unknown modifier 'op_sel' on an operand that is not 16 bits wide");
}

void VectorOperation::run(const Pass &pass, const State &state,
                          LaneResults &results) const {
  LaneSources sources;
  std::array<std::array<Row, 2>, kMaxSources> spares;
  for (size_t index = 0; index < pass.size(); ++index) {
    const Row *&low = sources.low[index];
    const Row *&high = sources.high[index];
    std::array<Row, 2> &spare = spares[index];
    pass[index].load(state, low, high, spare);
    if (index == 0 && dpp) {
      low = &(spare[0] = dpp->permute(*low, state.exec()));
      if (is64Bit(pass[0].type))
        high = &(spare[1] = dpp->permute(*high, state.exec()));
    }
    pass[index].modify(state, low, high, spare);
  }
  loop(sources, clamp, results);
  finishFloats(state, results);
}

void VectorOperation::finishFloats(const State &state,
                                   LaneResults &results) const {
  Row &values = results.low;
  if (producesF16() && state.scalars[kSaturate])
    forEachLane(state.exec(), [&](unsigned lane) {
      if ((values[lane] & 0x7fff) == 0x7c00 ||
          (values[lane] >> 16 & 0x7fff) == 0x7c00)
        fail("an infinite f16 result under FP16_OVFL is not emulated");
    });
  if (signature.result == Type::F64 && clamp) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      auto value = fromBits<f64>(u64{results.high[lane]} << 32 | values[lane]);
      auto bits = std::bit_cast<u64>(toUnit(value));
      values[lane] = static_cast<u32>(bits);
      results.high[lane] = bits >> 32;
    }
  }
  if (signature.result == Type::F16 && clamp)
    transform(values, values, [&](u32 bits) {
      return std::bit_cast<u16>(toUnit(asF16(bits)));
    });
  if (signature.result != Type::F32)
    return;
  if (outputScale != 1) {
    if (state.ieeeMode || !state.flushesF32Denormals)
      fail(
          "the chip ignores an output modifier in IEEE mode or with denormals");
    transform(values, values,
              [&](u32 bits) { return bitsOf(asF32(bits) * outputScale); });
  }
  if (clamp)
    transform(values, values,
              [&](u32 bits) { return bitsOf(toUnit(asF32(bits))); });
  if (state.flushesF32Denormals)
    transform(values, values, flushBits);
}

void VectorOperation::place(Row &values, const Row &old) const {
  u32 mask = field.mask();
  u32 kept = rest == Rest::Preserve ? ~mask : 0;
  u32 sign = mask & ~(mask >> 1);
  u32 extension = rest == Rest::SignExtend ? ~(sign - 1) : 0;
  unsigned shift = field.shift;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    u32 bits = values[lane] << shift & mask;
    values[lane] = bits | (bits & sign ? extension : 0) | (old[lane] & kept);
  }
}

void VectorOperation::operator()(State &state) const {
  LaneResults results;
  run(passes[0], state, results);
  if (passes.size() == 2) {
    LaneResults second;
    run(passes[1], state, second);
    if (is16Bit(signature.result))
      for (unsigned lane = 0; lane < kLanes; ++lane)
        results.low[lane] |= second.low[lane] << 16;
    else
      results.high = second.low;
  }
  uint64_t lanes = dpp ? dpp->writtenLanes(state.exec()) : state.exec();
  if (destination.count != 0) {
    if (field.width != 32)
      place(results.low, state.row(destination.id));
    writeLanes(state.row(destination.id), results.low, lanes);
    if (destination.count == 2)
      writeLanes(state.row(destination.id + 1), results.high, lanes);
  }
  if (signature.writesFlag) {
    uint64_t flags = 0;
    for (unsigned lane = 0; lane < kLanes; ++lane)
      flags |= uint64_t{results.flags[lane]} << lane;
    state.setPair(flagDestination.id, flags & lanes);
  }
}

} // namespace

void bindVector(const Signature &signature, LaneLoop loop, unsigned traits,
                Syntax &syntax, Instruction &instruction) {
  instruction.compute =
      VectorOperation(signature, loop, traits, syntax, instruction);
}

} // namespace kvq::emulator
