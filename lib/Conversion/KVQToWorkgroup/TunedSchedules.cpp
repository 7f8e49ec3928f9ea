#include "kvq/Conversion/TunedSchedules.h"

#include "kvq/Dialect/Workgroup/IR/Sweep.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::kvq {

std::string ScheduleChoice::spell() const {
  SmallVector<std::string> words;
  for (auto [name, value] :
       {std::pair("step-tokens=", stepTokens), std::pair("waves=", waves),
        std::pair("wave-queries=", waveQueries)})
    if (value != 0)
      words.push_back(name + std::to_string(value));
  if (!warm)
    words.emplace_back("warm=false");
  if (!cooperative)
    words.emplace_back("cooperative=false");
  return words.empty() ? "the default" : llvm::join(words, " ");
}

std::optional<std::string> describeForTuning(const wg::Sweep &sweep) {
  const wg::Batch &batch = sweep.batch;
  auto op = cast<PagedAttentionOp>(batch.op);
  if (sweep.kind == wg::SweepKind::Raw || !op.getScores().empty() ||
      MapRowsOp::fusedInto(op.getQuery()))
    return std::nullopt;
  return llvm::formatv(
      "{0}{1}{2}{3}, {4} query heads, max_query_len {5}, window {6}, "
      "lookahead {7}, {8}, {9}",
      sweep.name(), batch.isSparse() ? ", sparse" : "",
      batch.chunkKey ? ", raw chunk" : "", op.getSoftCap() ? ", soft cap" : "",
      sweep.queryHeads, batch.maxQueryLen, batch.window, batch.lookahead,
      Type(batch.cache.getType()), Attribute(batch.lowering));
}

const ScheduleChoice *findTunedChoice(const wg::Sweep &sweep,
                                      const TunedSchedules &tuned) {
  const std::optional<std::string> kernel =
      tuned.empty() ? std::nullopt : describeForTuning(sweep);
  const auto found = kernel ? tuned.find(*kernel) : tuned.end();
  return found == tuned.end() || found->second == ScheduleChoice()
             ? nullptr
             : &found->second;
}

} // namespace mlir::kvq
