// The options that kvq-compile and kvqCompile share.

#ifndef KVQ_LIB_CAPI_REQUEST_H
#define KVQ_LIB_CAPI_REQUEST_H

#include "Tuning/Tuner.h"
#include "kvq/Compiler/Model.h"
#include "kvq/Compiler/kvq.h"

#include <variant>

namespace mlir::kvq {

struct Request {
  std::string output;
  std::optional<std::string> emit;
  bool explain = false;
  BackendOptions backend;
  /// The file of tuned schedules. Empty for none.
  std::string schedules;
  bool tunes = false;
  TuningOptions tuning;
  LayerConfig layer;
  /// The JSON of a call, which stands for a program.
  std::optional<std::string> call;
  bool hasModel = false;
  ModelOptions model;
};

struct Flag {
  /// A program states its own layer, and so takes only the general flags.
  enum class Role : uint8_t {
    General,
    RequiredOfLayer,
    OptionalOfLayer,
    OfModel,
    /// For the Python package, and not on the command line.
    Internal
  };

  Role role;
  StringRef name;
  std::variant<std::string *, std::optional<std::string> *, int64_t *,
               std::optional<int64_t> *, std::optional<double> *, bool *>
      field;
  StringRef valueName;
  StringRef help;
};

/// Every flag, each pointing into `request`.
std::vector<Flag> getFlags(Request &request);

/// Checks that the options exist, have values of their types and go together.
FailureOr<Request> parseRequest(Location loc, ArrayRef<KvqOption> options,
                                bool hasProgram);

} // namespace mlir::kvq

#endif // KVQ_LIB_CAPI_REQUEST_H
