kvq_tablegen(KVQInterfaces.td
  KVQInterfaces.h.inc -gen-attr-interface-decls
  KVQInterfaces.cpp.inc -gen-attr-interface-defs)
kvq_tablegen(KVQAttrs.td
  KVQEnums.h.inc -gen-enum-decls
  KVQEnums.cpp.inc -gen-enum-defs
  KVQAttrs.h.inc -gen-attrdef-decls
  KVQAttrs.cpp.inc -gen-attrdef-defs)
kvq_tablegen(KVQOps.td
  KVQDialect.h.inc -gen-dialect-decls
  KVQDialect.cpp.inc -gen-dialect-defs
  KVQTypes.h.inc -gen-typedef-decls
  KVQTypes.cpp.inc -gen-typedef-defs
  KVQOps.h.inc -gen-op-decls
  KVQOps.cpp.inc -gen-op-defs)
