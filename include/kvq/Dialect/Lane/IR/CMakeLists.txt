kvq_tablegen(LaneOps.td
  LaneDialect.h.inc -gen-dialect-decls LaneDialect.cpp.inc -gen-dialect-defs
  LaneOps.h.inc -gen-op-decls LaneOps.cpp.inc -gen-op-defs)
