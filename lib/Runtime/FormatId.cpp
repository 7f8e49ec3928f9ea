#include "FormatId.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace kvq::runtime {

/// The words of each parameter, by the format's own parameter that holds it and
/// by its name: {"key", "bits"} has "4". An encoding's name is under {"key",
/// ""}, or under {"2 encoding", ""} for the second part of a key.
using Parameters = std::map<std::pair<std::string, std::string>, std::string>;

static constexpr std::string_view blanks = " \t\r\n";
static constexpr std::string_view separators = " \t\r\n<>[]=,:\"";

template <typename Number, typename... Base>
static std::optional<Number> parse(std::string_view word, Base... base) {
  Number number{};
  const char *end = std::to_address(word.end());
  const auto [stop, error] =
      std::from_chars(std::to_address(word.begin()), end, number, base...);
  return error == std::errc() && stop == end ? std::optional(number)
                                             : std::nullopt;
}

static std::string spell(float number) {
  // The sum turns -0 into 0.
  return std::to_string(std::bit_cast<uint32_t>(number + 0.0F)) + "f ";
}

/// MLIR prints a large matrix as the hexadecimal string of its bytes.
static std::string spellBytes(std::string_view digits) {
  constexpr size_t digitsEach = 2 * sizeof(float);
  std::string words;
  for (size_t i = 0; i < digits.size(); i += digitsEach) {
    const auto bytes = parse<uint32_t>(digits.substr(i, digitsEach), 16);
    if (!bytes)
      return std::string(digits);
    words += spell(std::bit_cast<float>(__builtin_bswap32(*bytes)));
  }
  return words;
}

static std::string spellWord(std::string_view word, std::string_view parameter,
                             bool isQuoted) {
  const bool isHex = word.starts_with("0x");
  if (isHex && isQuoted)
    return spellBytes(word.substr(2));
  const auto integer =
      isHex ? parse<uint64_t>(word.substr(2), 16) : parse<uint64_t>(word, 10);
  if (integer && (parameter == "seed" || parameter == "bits"))
    return std::to_string(*integer) + " ";
  if (integer && isHex)
    return spell(std::bit_cast<float>(static_cast<uint32_t>(*integer)));
  if (const auto number = parse<double>(word))
    return spell(static_cast<float>(*number));
  // The type of a number or of a matrix says nothing more.
  if (word == "tensor" || word.ends_with("f32"))
    return "";
  constexpr std::string_view dialect = "#kvq.";
  return std::string(
             word.substr(word.starts_with(dialect) ? dialect.size() : 0)) +
         " ";
}

static Parameters readParameters(std::string_view text) {
  Parameters parameters;
  Parameters::key_type current;
  int64_t depth = 0;
  int64_t keyParts = 0;
  for (size_t start = 0; start < text.size();) {
    const size_t end =
        std::min(text.find_first_of(separators, start), text.size());
    if (end == start) {
      depth += text[start] == '<' ? 1 : text[start] == '>' ? -1 : 0;
      ++start;
      continue;
    }
    const std::string_view word = text.substr(start, end - start);
    const size_t next = text.find_first_not_of(blanks, end);
    if (word == "#kvq.part")
      ++keyParts;
    else if (next == std::string_view::npos || text[next] != '=')
      parameters[current] +=
          spellWord(word, current.second, text.substr(end).starts_with('"'));
    else if (depth <= 1)
      current = {std::string(word), ""};
    else if (word == "channels" || word == "encoding" || word == "rotation")
      current = {std::to_string(keyParts) + " " + std::string(word), ""};
    else
      current.second = word;
    start = end;
  }
  return parameters;
}

/// KVQAttrs.td gives these defaults.
static bool isDefault(const Parameters::value_type &parameter) {
  const auto &[part, name] = parameter.first;
  const std::string &words = parameter.second;
  // Only an encoding's seed has one. A rotation with no seed has no signs.
  const bool isEncoding = part == "key" || part.ends_with("encoding");
  return (name == "seed" && isEncoding && words == "0 ") ||
         ((part.ends_with("_scale") || part == "rope") && words == "none ") ||
         words == "false " || (part == "rope_channels" && words == spell(0)) ||
         (part == "slot_alignment" && words == spell(1)) ||
         (name == "scale" && words == spell(1)) ||
         (name == "scale_factor" && words == spell(0.156F));
}

FormatId identifyFormat(std::string_view text) {
  std::string lower(text);
  for (char &c : lower)
    c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  std::string spelling;
  for (const auto &parameter : readParameters(lower))
    // Raw tokens lie in another cache, and change no byte of this one.
    if (!isDefault(parameter) && !parameter.first.first.starts_with("raw_"))
      spelling += parameter.first.first + "." + parameter.first.second + "=" +
                  parameter.second;
  return FormatId{std::hash<std::string>()(spelling)};
}

} // namespace kvq::runtime
