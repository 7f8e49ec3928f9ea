// kvq-run's command line.

#ifndef KVQ_TOOLS_KVQ_RUN_OPTIONS_H
#define KVQ_TOOLS_KVQ_RUN_OPTIONS_H

#include <string>

namespace kvq::run {

struct Options {
  std::string bundle;
  std::string entry;
  std::string input;
  std::string output;
  /// Empty for none.
  std::string stats;
  bool emulate = false;
  bool unchecked = false;
  /// Zero for no timing.
  unsigned repeat = 0;
};

/// Exits after --help or a usage error.
Options parseOptions(int argc, char **argv);

} // namespace kvq::run

#endif // KVQ_TOOLS_KVQ_RUN_OPTIONS_H
