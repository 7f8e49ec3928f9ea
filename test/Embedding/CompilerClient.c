// Loads the bundle of the documented example, then misuses the compiler's
// interface. test_c_api.py reads what it prints.

#include "kvq/Compiler/kvq.h"
#include "kvq/Runtime/kvq.h"

#include <stdio.h>

static void report(const KvqResult *result) {
  printf(result->succeeded ? "succeeded" : "failed");
  for (size_t i = 0; i < result->diagnosticCount; ++i) {
    const KvqDiagnostic *d = &result->diagnostics[i];
    printf(" %u:%u %.72s", d->line, d->column, d->message);
  }
  printf("\n");
  kvqFreeResult(result);
}

int main(void) {
  KvqBundle *bundle = NULL;
  KvqBundleInfo info;
  if (kvqLoad("bundle", KVQ_BACKEND_EMULATOR, &bundle) != KVQ_OK ||
      kvqGetBundleInfo(bundle, &info) != KVQ_OK) {
    fprintf(stderr, "%s\n", kvqLastError());
    return 1;
  }
  printf("bundle for %s with %zu entries\n", info.chip, info.entryCount);
  kvqUnload(bundle);

  report(kvqRunPipeline(NULL, "cse", 0));
  report(kvqCompile(NULL, NULL, 1));
  report(kvqCompile(NULL, &(KvqOption){"chip", NULL}, 1));
  report(kvqRunPipeline(&(KvqProgram){NULL, NULL, 3}, "cse", 0));
  report(kvqCompile(NULL, (KvqOption[]){{"chip", "cpu"}, {"chip", "cpu"}}, 2));
  report(kvqCompile(NULL, &(KvqOption){"sinks", "yes"}, 1));
  report(kvqCompile(NULL, &(KvqOption){"colour", "red"}, 1));
  // The size ends the program, and not a null character.
  report(kvqRunPipeline(&(KvqProgram){NULL, "nonsense and more", 8}, "cse", 0));
  kvqFreeResult(NULL);
  return 0;
}
