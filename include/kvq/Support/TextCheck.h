// What every reader of JSON or MLIR checks before it parses. Internal. The
// runtime uses it too, so nothing here may depend on LLVM.

#ifndef KVQ_SUPPORT_TEXTCHECK_H
#define KVQ_SUPPORT_TEXTCHECK_H

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

namespace kvq {

/// The parsers, and what walks their results, recurse without a limit.
inline constexpr int deepestNesting = 256;

/// Where a bracket first opens deeper than that, outside strings and comments.
inline std::optional<size_t> findDeepBracket(std::string_view text) {
  int depth = 0;
  bool isInString = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    const std::string_view pair = text.substr(i, 2);
    isInString ^= c == '"';
    if (isInString)
      i += c == '\\';
    else if (pair == "//")
      i = std::min(text.find_first_of("\r\n", i), text.size());
    else if (pair == "->" || pair == "<=" || pair == ">=")
      ++i;
    else if (c == ')' || c == ']' || c == '}' || c == '>')
      depth = std::max(depth - 1, 0);
    else if (c == '(' || c == '[' || c == '{' || c == '<')
      ++depth;
    if (depth > deepestNesting)
      return i;
  }
  return std::nullopt;
}

/// Why no parser should be given `text`, if that is so.
inline std::optional<std::string> findTextDefect(std::string_view text) {
  if (const size_t offset = text.find('\0'); offset != std::string_view::npos)
    return "expected UTF-8 text, but got a null byte at offset " +
           std::to_string(offset) + ", as in UTF-16 or a binary file";
  if (const std::optional<size_t> offset = findDeepBracket(text))
    return "expected brackets nested at most " +
           std::to_string(deepestNesting) + " deep, but got more on line " +
           std::to_string(std::ranges::count(text.substr(0, *offset), '\n') +
                          1);
  return std::nullopt;
}

} // namespace kvq

#endif // KVQ_SUPPORT_TEXTCHECK_H
