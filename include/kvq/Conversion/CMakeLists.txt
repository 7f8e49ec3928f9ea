kvq_tablegen(GPUPasses.td GPUPasses.h.inc "-gen-pass-decls -name GPUConversion")
