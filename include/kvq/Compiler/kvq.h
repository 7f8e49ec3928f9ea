// The C interface of libkvq-compiler.so. The library holds its own LLVM and
// exports nothing else, so it can share a process with any other LLVM.
//
// Any thread may call it. Compilations run one at a time, and a fork waits for
// the current one. They neither depend on nor change the program's locale and
// signal handlers.

#ifndef KVQ_COMPILER_KVQ_H
#define KVQ_COMPILER_KVQ_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/// The release, such as "0.1.0".
const char *kvqCompilerVersion(void);
/// A digest of this library, its LLVM included, and of the vector unit that
/// "cpu" means on this machine. Compilers with one digest turn equal inputs
/// into equal bytes, so it belongs in a cache's key.
const char *kvqCompilerDigest(void);

/// A module, as MLIR text or bytecode.
typedef struct {
  /// What diagnostics call it. May be null.
  const char *name;
  const char *data;
  size_t size;
} KvqProgram;

/// A flag of kvq-compile without its dashes, such as {"head-dim", "128"}. A
/// switch takes "true" or "false".
typedef struct {
  const char *name;
  const char *value;
} KvqOption;

typedef enum {
  KVQ_SEVERITY_ERROR,
  KVQ_SEVERITY_WARNING,
  /// Only with the option "explain".
  KVQ_SEVERITY_REMARK,
  /// It belongs to the diagnostic before it.
  KVQ_SEVERITY_NOTE,
} KvqSeverity;

typedef struct {
  KvqSeverity severity;
  const char *message;
  /// Empty, with line and column 0, if it concerns no place in a program.
  const char *file;
  unsigned line;
  unsigned column;
} KvqDiagnostic;

/// What it points to lives until kvqFreeResult.
typedef struct {
  /// If zero, one of the diagnostics is an error.
  int succeeded;
  /// What the tool would print to standard output.
  const char *text;
  /// The diagnostics as the tool would print them, with their source lines.
  const char *log;
  const KvqDiagnostic *diagnostics;
  size_t diagnosticCount;
} KvqResult;

/// Does what kvq-compile does: writes a bundle to the directory "o", or prints
/// the level "emit". `program` is null if the options describe a layer or
/// name a model. The result is never null.
const KvqResult *kvqCompile(const KvqProgram *program, const KvqOption *options,
                            size_t optionCount);

/// Runs passes on a program and prints it. `pipeline` is in MLIR's syntax, with
/// or without the outer "builtin.module(...)". The result is never null.
const KvqResult *kvqRunPipeline(const KvqProgram *program, const char *pipeline,
                                int allowUnregisteredDialects);

/// Accepts null.
void kvqFreeResult(const KvqResult *result);

/// The `main` of kvq-compile and of kvq-opt. Each takes over the process: it
/// sets signal handlers, may exit, and must be the last call to this library.
int kvqCompileMain(int argc, char **argv);
int kvqOptMain(int argc, char **argv);

#ifdef __cplusplus
}
#endif

#endif // KVQ_COMPILER_KVQ_H
