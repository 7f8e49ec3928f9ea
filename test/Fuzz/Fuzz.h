// What the fuzzers share. Each defines `fuzz`.

#ifndef KVQ_TEST_FUZZ_FUZZ_H
#define KVQ_TEST_FUZZ_FUZZ_H

#include <string>
#include <string_view>

namespace kvq::fuzzing {

/// Reads `input` and uses the result. Gives whether the reader accepted it.
bool fuzz(std::string_view input);

/// Aborts, which a fuzzer counts as a finding.
void require(bool holds, std::string_view claim);

/// The path of a file in memory, which holds `contents` until the next call.
std::string asFile(std::string_view contents);

} // namespace kvq::fuzzing

#endif // KVQ_TEST_FUZZ_FUZZ_H
