// Everything that kvq's tools can parse and run.

#ifndef KVQ_REGISTRATION_H
#define KVQ_REGISTRATION_H

namespace mlir {
class DialectRegistry;
} // namespace mlir

namespace mlir::kvq {

/// kvq's dialects, and the upstream dialects and interfaces that it lowers to.
void registerDialects(DialectRegistry &registry);

/// kvq's passes and pipelines, and the upstream passes that go with them.
/// Later calls do nothing.
void registerPasses();

} // namespace mlir::kvq

#endif // KVQ_REGISTRATION_H
