// The matrix cores. For a tile of side M, lane l holds row l % M of A and
// column l % M of B, and its group l / M decides which k.

#include "Chip.h"
#include "Fault.h"
#include "Opcodes/Table.h"

#include <cmath>

namespace kvq::emulator {
namespace {

constexpr unsigned kMaxSide = 32;
constexpr unsigned kMaxDepth = 128;
constexpr unsigned kMaxLaneElements = 32;
/// Elements along k that share a scale.
constexpr unsigned kScaleBlock = 32;

enum class Element : uint8_t { F32, F16, BF16, Fp8, Bf8, Fp4 };

unsigned widthOf(Element element) {
  constexpr std::array<unsigned, 6> kBits = {32, 16, 16, 8, 8, 4};
  return kBits[static_cast<unsigned>(element)];
}

struct Shape {
  unsigned side;
  unsigned depth;

  unsigned groups() const { return kLanes / side; }
  unsigned laneElements() const { return depth / groups(); }
  unsigned resultRegisters() const { return side * side / kLanes; }
};

/// Element e of lane l is at 64 e + l.
using Elements = std::array<f32, size_t{kMaxLaneElements} * kLanes>;
using Tile = std::array<std::array<f32, kMaxSide>, kMaxSide>;

/// The A or the B operand.
class Factor {
public:
  Factor(const Operand &operand, Element element, Shape shape, bool fnuz);
  void decode(const State &state, Elements &elements) const;

  /// Where the `side` values for each k start among the elements.
  std::array<uint16_t, kMaxDepth> offsets{};

private:
  unsigned id;
  Element element;
  unsigned count;
  const std::array<f32, 256> *values;
};

Factor::Factor(const Operand &operand, Element element, Shape shape, bool fnuz)
    : id(operand.id), element(element), count(shape.laneElements()) {
  unsigned registers = count * widthOf(element) / 32;
  if (!operand.isVector() || operand.count < registers)
    fail("expected {0} vector registers, got '{1}'", registers, operand.text);
  Minifloat format = Minifloat::E2M1;
  if (element == Element::Fp8)
    format = fnuz ? Minifloat::E4M3Fnuz : Minifloat::E4M3;
  else if (element == Element::Bf8)
    format = fnuz ? Minifloat::E5M2Fnuz : Minifloat::E5M2;
  values = &valuesOf(format);

  // A lane holds consecutive k for at most 128 bits. Then the groups take
  // their turns again.
  unsigned run = std::min(count, 128 / widthOf(element));
  for (unsigned k = 0; k < shape.depth; ++k) {
    unsigned group = k / run % shape.groups();
    unsigned index = k % run + k / (run * shape.groups()) * run;
    offsets[k] = index * kLanes + group * shape.side;
  }
}

void Factor::decode(const State &state, Elements &elements) const {
  unsigned bits = widthOf(element);
  for (size_t index = 0; index < count; ++index) {
    const Row &row = state.row(id + index * bits / 32);
    unsigned shift = index * bits % 32;
    auto convert = [&](auto function) {
      for (unsigned lane = 0; lane < kLanes; ++lane)
        elements[index * kLanes + lane] = function(row[lane] >> shift);
    };
    if (element == Element::F32)
      convert([](u32 code) { return asF32(code); });
    else if (element == Element::F16)
      convert([](u32 code) { return f32{asF16(code)}; });
    else if (element == Element::BF16)
      convert([](u32 code) { return asF32(code << 16); });
    else
      convert([&table = *values](u32 code) { return table[code & 0xff]; });
  }
}

/// One E8M0 byte in each lane.
struct Scale {
  Scale(const Operand &operand, unsigned byte)
      : id(operand.id), shift(8 * byte) {
    if (!operand.isVector())
      uniform = Uniform(operand, Type::F32);
  }

  std::array<f64, kLanes> read(const State &state) const {
    std::array<f64, kLanes> scales;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      u32 word = uniform ? uniform->read(state) : state.row(id)[lane];
      scales[lane] = scaleOf(word >> shift & 0xff);
    }
    return scales;
  }

  unsigned id;
  unsigned shift;
  std::optional<Uniform> uniform;
};

struct Mfma {
  void operator()(State &state) const;
  void multiply(const Elements &left, const Elements &right, unsigned begin,
                unsigned end, Tile &product) const;

  Shape shape;
  Factor a;
  Factor b;
  unsigned destination;
  unsigned addend;
  std::optional<Uniform> uniformAddend;
  /// Empty, or A's and B's.
  std::vector<Scale> scales;
};

void Mfma::multiply(const Elements &left, const Elements &right, unsigned begin,
                    unsigned end, Tile &product) const {
  // Blocks of 4 by 16 keep their sums in the host's registers.
  for (unsigned row = 0; row < shape.side; row += 4) {
    for (unsigned column = 0; column < shape.side; column += 16) {
      std::array<std::array<f32, 16>, 4> sums{};
      for (unsigned k = begin; k < end; ++k) {
        const f32 *x = &left[a.offsets[k] + row];
        const f32 *y = &right[b.offsets[k] + column];
#pragma GCC unroll 4
        for (unsigned i = 0; i < 4; ++i)
#pragma GCC unroll 16
          for (unsigned j = 0; j < 16; ++j)
            sums[i][j] = std::fma(x[i], y[j], sums[i][j]);
      }
      for (unsigned i = 0; i < 4; ++i)
        std::ranges::copy(sums[i], &product[row + i][column]);
    }
  }
}

/// Ignores EXEC and keeps denormals.
void Mfma::operator()(State &state) const {
  Elements left;
  Elements right;
  a.decode(state, left);
  b.decode(state, right);
  size_t side = shape.side;
  Tile product;
  if (scales.empty()) {
    multiply(left, right, 0, shape.depth, product);
  } else {
    std::array<f64, kLanes> rowScales = scales[0].read(state);
    std::array<f64, kLanes> columnScales = scales[1].read(state);
    product = {};
    for (unsigned block = 0; block < shape.depth / kScaleBlock; ++block) {
      Tile part;
      multiply(left, right, block * kScaleBlock, (block + 1) * kScaleBlock,
               part);
      for (unsigned i = 0; i < side; ++i)
        for (unsigned j = 0; j < side; ++j)
          product[i][j] +=
              static_cast<f32>(part[i][j] * rowScales[side * block + i] *
                               columnScales[side * block + j]);
    }
  }

  // The addend may overlap the destination, so it is read in full first.
  std::array<Row, 16> results;
  for (unsigned r = 0; r < shape.resultRegisters(); ++r) {
    Row &result = results[r];
    if (uniformAddend)
      result.fill(uniformAddend->read(state));
    else
      result = state.row(addend + r);
    for (unsigned group = 0; group < shape.groups(); ++group) {
      unsigned row = r / 4 * 4 * shape.groups() + 4 * group + r % 4;
      for (unsigned j = 0; j < side; ++j) {
        u32 &sum = result[group * side + j];
        sum = bitsOf(asF32(sum) + product[row][j]);
      }
    }
  }
  std::copy_n(results.begin(), shape.resultRegisters(),
              &state.row(destination));
}

Mfma bindOperands(Shape shape, Element a, Element b, bool fnuz, Syntax &syntax,
                  Instruction &instruction) {
  const Operand &addend = syntax.operand(3);
  instruction.addWrite(syntax.operand(0));
  for (const Operand &operand : llvm::drop_begin(syntax.operands))
    instruction.addRead(operand);
  Mfma mfma{shape, Factor(syntax.operand(1), a, shape, fnuz),
            Factor(syntax.operand(2), b, shape, fnuz), syntax.operand(0).id,
            addend.id};
  if (!addend.isVector())
    mfma.uniformAddend = Uniform(addend, Type::F32);
  return mfma;
}

std::string nameOf(Shape shape) {
  return llvm::formatv("f32_{0}x{0}x{1}_", shape.side, shape.depth);
}

void addPlain(OpcodeTable &table, Shape shape, const std::string &types,
              Element a, Element b, unsigned clocks) {
  table.add(
      "v_mfma_" + nameOf(shape) + types, Unit::Mfma,
      [=, fnuz = table.chip.fnuz](Syntax &syntax, Instruction &instruction) {
        instruction.issueSlots = clocks / 4;
        instruction.compute =
            bindOperands(shape, a, b, fnuz, syntax, instruction);
      });
}

Element takeFormat(Syntax &syntax, const std::string &modifier) {
  int64_t format = syntax.takeInteger(modifier).value_or(0);
  if (format == 0)
    return Element::Fp8;
  if (format == 1)
    return Element::Bf8;
  if (format != 4)
    fail("unknown modifier '{0}:{1}'", modifier, format);
  return Element::Fp4;
}

/// Takes twice `fp4Clocks` if either operand is 8 bits wide.
void addMixedFormat(OpcodeTable &table, Shape shape, unsigned fp4Clocks) {
  auto binder = [=](Syntax &syntax, Instruction &instruction) {
    Element a = takeFormat(syntax, "cbsz");
    Element b = takeFormat(syntax, "blgp");
    bool allFp4 = a == Element::Fp4 && b == Element::Fp4;
    instruction.issueSlots = (allFp4 ? 1 : 2) * fp4Clocks / 4;
    Mfma mfma = bindOperands(shape, a, b, false, syntax, instruction);
    if (syntax.operands.size() > 4) {
      unsigned low = syntax.takeList("op_sel").value_or(0);
      unsigned high = syntax.takeList("op_sel_hi").value_or(0);
      for (unsigned index : {0, 1})
        mfma.scales.emplace_back(syntax.operand(4 + index),
                                 (low >> index & 1) + 2 * (high >> index & 1));
    }
    instruction.compute = mfma;
  };
  table.add("v_mfma_" + nameOf(shape) + "f8f6f4", Unit::Mfma, binder);
  table.add("v_mfma_scale_" + nameOf(shape) + "f8f6f4", Unit::Mfma, binder);
}

} // namespace

void addMatrix(OpcodeTable &table) {
  using enum Element;
  for (unsigned side : {16, 32}) {
    // Twice the side has half the depth and takes twice the clocks.
    auto shape = [=](unsigned depthAt16) {
      return Shape{side, depthAt16 * 16 / side};
    };
    unsigned clocks = side;
    addPlain(table, shape(4), "f32", F32, F32, 2 * clocks);
    for (unsigned depth : {16, 32}) {
      addPlain(table, shape(depth), "f16", F16, F16, clocks);
      addPlain(table, shape(depth), "bf16", BF16, BF16, clocks);
    }
    addPlain(table, shape(32), "fp8_fp8", Fp8, Fp8, clocks);
    addPlain(table, shape(32), "fp8_bf8", Fp8, Bf8, clocks);
    addPlain(table, shape(32), "bf8_fp8", Bf8, Fp8, clocks);
    addPlain(table, shape(32), "bf8_bf8", Bf8, Bf8, clocks);
    addMixedFormat(table, shape(128), clocks);
  }
}

} // namespace kvq::emulator
