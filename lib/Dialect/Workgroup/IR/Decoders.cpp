#include "kvq/Dialect/Workgroup/IR/Decoders.h"

#include "llvm/Support/FormatVariadic.h"

#include <cmath>
#include <ranges>

namespace mlir::kvq::wg {

static constexpr int64_t microscaledGroup = 32;

DecodeJob::DecodeJob(const RowPart &part, Side side, const Target &target)
    : side(side), target(target), encoding(part.encoding),
      channels(part.channels),
      groups(channels / encoding.getGroupSize(channels)),
      levels(encoding.getLevels(channels)) {
  // Planes are decoded as nibbles, whose top bit is never set.
  if (encoding.hasBitPlanes())
    levels.append(SmallVector<float>(levels));
}

int64_t DecodeJob::tableBytes() const {
  bool hasTwo = encoding.hasSketch() &&
                sketchDecoder(Decoder::PairLut) == Decoder::PairLut;
  return pairTableBytes(std::ssize(levels)) * (hasTwo ? 2 : 1);
}

FloatType DecodeJob::operandType() const {
  return encoding.getBits() == 16 ? encoding.getCodeType()
                                  : Float16Type::get(encoding.getContext());
}

/// A value's weight includes its scale, which must therefore be near the row's
/// true size. With a level at or near zero it may be far above, and would push
/// the other tokens' weights out of f16's range.
bool DecodeJob::evensOutRows() const {
  constexpr float widestRatio = 64;
  // Other rows reach their largest level, or have an offset to make up for it.
  if (side == Side::Key || groups > 1 || encoding.hasOffset() ||
      encoding.getCodeType())
    return false;
  auto [smallest, largest] = std::ranges::minmax(
      llvm::map_to_vector(levels, [](float level) { return std::abs(level); }));
  return smallest * widestRatio < largest || encoding.learnsLevels();
}

std::optional<StringRef> DecodeJob::findByteObstacle() const {
  if (!target.groupByteInstruction)
    return "sm_90 or gfx950";
  if (encoding.getBits() > 4 || groups > 1 || encoding.hasOffset() ||
      encoding.hasSketch() || encoding.learnsLevels())
    return "keys of a fixed codebook with one scale, and no sketch";
  if (paddedChannels(channels) < swizzledRowBytes)
    return "keys of more than 64 channels";
  return std::nullopt;
}

std::optional<Fp8Kind> DecodeJob::fp8Kind() const {
  if (encoding.getBits() != 8 || !encoding.getCodeType())
    return std::nullopt;
  return isa<Float8E4M3FNUZType>(encoding.getCodeType()) ? Fp8Kind::FNUZ
                                                         : Fp8Kind::OCP;
}

static bool levelsAre(ArrayRef<float> levels,
                      function_ref<float(size_t)> levelOf) {
  return llvm::equal(levels,
                     llvm::map_range(llvm::seq(levels.size()), levelOf));
}

bool DecodeJob::isMxfp4() const {
  return encoding.getBits() == 4 && channels == groups * microscaledGroup &&
         levelsAre(levels, fromE2M1);
}

std::optional<std::string> DecodeJob::findObstacle(Decoder decoder) const {
  auto needs = [&](StringRef what) {
    return llvm::formatv("it needs {0}, but the encoding is {1}", what,
                         Attribute(encoding))
        .str();
  };
  auto lacks = [&](StringRef what) {
    return (target.chip + " has no " + what).str();
  };
  unsigned bits = encoding.getBits();
  if (encoding.learnsLevels() && decoder != Decoder::BytePermute)
    return needs("the same levels for all heads");
  switch (decoder) {
  case Decoder::ScaledMfma:
    if (!isMxfp4())
      return needs("MXFP4");
    if (side == Side::Value)
      return "the values' scales do not run along the summed axis";
    if (!target.scaledMatrixInstruction)
      return lacks("scaled matrix instruction");
    break;
  case Decoder::HardwareConversion:
    if (!isMxfp4() && !fp8Kind())
      return needs("MXFP4 or FP8");
    if (fp8Kind() && fp8Kind() != target.fp8)
      return lacks("conversion from this kind of FP8");
    if (isMxfp4() && !target.convertsFp4)
      return lacks("FP4 conversion");
    break;
  case Decoder::BitArithmetic:
    if (encoding.getCodeType() || (groups != 1 && !multipliesOut()) ||
        !levelsAre(levels, [](size_t code) { return code; }))
      return needs("evenly spaced levels with one scale");
    if (side == Side::Key && bits != 8)
      return "it pairs two tokens in a register, which suits only the values";
    break;
  case Decoder::PairLut:
  case Decoder::BytePermute:
    if (bits > 4)
      return needs("codes of at most 4 bits");
    break;
  case Decoder::Fp4Shift:
    if (bits != 4 || !levelsAre(levels, fromE2M1))
      return needs("MXFP4 or NVFP4");
    if (side == Side::Key)
      return "its results are too small for the range of the keys' scales";
    break;
  case Decoder::Fp8Shift:
    if (!fp8Kind())
      return needs("FP8");
    break;
  case Decoder::Passthrough:
    if (bits != 16)
      return needs("bf16 or f16");
    break;
  }
  return std::nullopt;
}

static float roundToHalf(double value) {
  return toHalf(value).convertToFloat();
}

/// Vector instructions that a lane spends on two codes.
static double instructionsPerPair(const DecodeJob &job, Decoder decoder) {
  double pairingTokens = job.side == Side::Value ? 1 : 0;
  double groupScale = job.groups > 1 ? 1 : 0;
  switch (decoder) {
  case Decoder::ScaledMfma:
    return 0;
  case Decoder::HardwareConversion:
    return 1 + pairingTokens;
  case Decoder::BitArithmetic:
    return 1.5;
  case Decoder::PairLut:
    return (job.encoding.getBits() == 3 ? 2 : 1) + groupScale + pairingTokens +
           (job.target.readsTakeSlots ? 1 : 0);
  case Decoder::BytePermute:
    return (job.target.permutesByNibbles ? 5 : 7) + groupScale + pairingTokens;
  case Decoder::Fp4Shift:
    return 4;
  case Decoder::Fp8Shift:
    return job.fp8Kind() == Fp8Kind::FNUZ ? 9 : 6;
  case Decoder::Passthrough:
    return pairingTokens;
  }
  llvm_unreachable("unknown decoder");
}

double DecodeJob::slotsPerToken(Decoder decoder,
                                const MatrixInstruction &instruction,
                                unsigned queryTerms) const {
  auto perToken = [&](double slots, int64_t tokens) {
    return slots / static_cast<double>(tokens);
  };
  if (decoder == Decoder::ScaledMfma) {
    const MatrixInstruction &scaled = *target.scaledMatrixInstruction;
    return perToken(scaled.slots *
                        llvm::divideCeil(queryTerms * channels, scaled.k()),
                    scaled.m());
  }
  return perToken(instructionsPerPair(*this, decoder) * channels,
                  2 * target.lanes) +
         perToken(instruction.slots * channels,
                  instruction.m() * instruction.k());
}

/// The power of two that lifts the squares of a codebook's smallest levels out
/// of f16's subnormals, as far as its largest leaves room.
static double findLift(ArrayRef<float> levels) {
  constexpr int lowestWanted = -7;
  constexpr int highestAllowed = 13;
  int wanted = 0;
  int allowed = 40;
  for (float level : levels)
    if (level != 0) {
      wanted = std::max(wanted, lowestWanted - std::ilogb(level));
      allowed = std::min(allowed, highestAllowed - std::ilogb(level));
    }
  return std::ldexp(1, std::min(wanted, allowed));
}

/// Some multiples of a codebook lose far less to f16 than others.
static double findBestGain(ArrayRef<float> levels) {
  constexpr int candidates = 1 << 12;
  double lift = findLift(levels);
  double best = lift;
  double leastError = INFINITY;
  for (int i = 0; i < candidates && leastError > 0; ++i) {
    double gain = lift * (1 + static_cast<double>(i) / candidates);
    double error = 0;
    for (float level : levels)
      error += std::pow(roundToHalf(level * gain) / gain - level, 2);
    if (error < leastError)
      std::tie(best, leastError) = std::pair(gain, error);
  }
  return best;
}

DecodedLevels::DecodedLevels(const DecodeJob &job, ArrayRef<float> exact,
                             Decoder decoder) {
  if (std::optional<Fp8Kind> kind = job.fp8Kind()) {
    constexpr size_t codeOfOcpOne = 0x38;
    double converted = kind == Fp8Kind::FNUZ ? 0.5 : 1;
    gain = (decoder == Decoder::Fp8Shift ? 0x1p-8 : converted) /
           exact[codeOfOcpOne];
    return;
  }
  // This lifts learned levels, which lie within 1, out of f16's subnormals.
  constexpr double gainOfLearned = 0x1p8;
  if (job.encoding.learnsLevels())
    gain = gainOfLearned;
  else
    gain = decoder == Decoder::BitArithmetic ? 0x1p-24 : findBestGain(exact);
  for (float level : exact)
    levels.push_back(roundToHalf(level * gain));
}

DecodedLevels::DecodedLevels(ArrayRef<float> exact) {
  constexpr int candidates = 256;
  double largest = std::max(std::ranges::max(exact), -std::ranges::min(exact));
  auto gainAt = [&](int i) {
    return INT8_MAX / largest * (1 - 0.25 * i / candidates);
  };
  gain =
      gainAt(std::ranges::min(std::views::iota(0, candidates), {}, [&](int i) {
        double error = 0;
        for (float level : exact)
          error +=
              std::pow(std::round(level * gainAt(i)) / gainAt(i) - level, 2);
        return error;
      }));
  for (float level : exact)
    levels.push_back(static_cast<float>(std::round(level * gain)));
}

Decoding::Decoding(const DecodeJob &job, Decoder decoder,
                   const MatrixInstruction &instruction, Users users)
    : DecodeJob(job), decoder(decoder), instruction(instruction),
      isStaged(users != Users::Wave), inBytes(users == Users::ByteProduct),
      decoded(inBytes ? DecodedLevels(job.levels)
                      : DecodedLevels(job, job.levels, decoder)),
      servesScores(users == Users::BothProducts && side == Side::Value),
      roundsOnce(multipliesOut() || (servesScores && encoding.hasOffset())),
      foldsFactors(roundsOnce || (users == Users::Team && side == Side::Value &&
                                  !encoding.getCodeType())) {}

Type Decoding::getFactorType(Factor factor, int64_t rows) const {
  int64_t padded = paddedChannels(channels);
  Type f32 = Float32Type::get(encoding.getContext());
  auto tileIf = [&](bool exists, int64_t columns, Type element) {
    return exists ? tileType({rows, columns}, element) : Type();
  };
  bool isScaled = decoder == Decoder::ScaledMfma;
  switch (factor) {
  case Factor::Levels:
    return tileIf(!isScaled, padded,
                  inBytes ? Type(IntegerType::get(encoding.getContext(), 8))
                          : operandType());
  case Factor::Scale:
    return tileIf(!isScaled || side == Side::Value, 1, f32);
  case Factor::Offset:
    return tileIf(hasOffset(), 1, f32);
  case Factor::SketchLevels:
    return tileIf(encoding.hasSketch(), padded, operandType());
  case Factor::SketchScale:
    return tileIf(encoding.hasSketch(), 1, f32);
  case Factor::Packets:
    return isScaled ? getSectionTiles(rows, encoding, channels).front()
                    : Type();
  case Factor::GroupScales:
    return tileIf(isScaled, padded / microscaledGroup, f32);
  }
  llvm_unreachable("unknown factor");
}

double Decoding::unfoldedGain() const {
  return encoding.normalizesLevels() ? 1 : decoded.gain * largestRatio();
}

/// The codes of a packet, or as many of them as one lane of the product takes.
int64_t Decoding::gainPeriod() const {
  if (isStaged)
    return Packing(encoding, channels).codes;
  int64_t inLanes = llvm::count_if(
      instruction.lhs.lanes, [](Bit bit) { return bit.axis == Axis::Row; });
  return std::min(Packing(encoding, channels).codes,
                  paddedChannels(channels) / channelWaves >> inLanes);
}

/// A key's small groups matter where the query is large, so they get all of
/// f16's range. A value's are lost in the error of its largest anyway.
double Decoding::largestRatio() const {
  constexpr int highestExponent = 14;
  if ((side == Side::Value && !servesScores) || groups == 1 || roundsOnce ||
      decoder == Decoder::ScaledMfma)
    return 1;
  float largest = std::ranges::max(decoded.levels);
  return std::ldexp(1, highestExponent - std::ilogb(largest));
}

} // namespace mlir::kvq::wg
