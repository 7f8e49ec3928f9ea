kvq_tablegen(GPUPasses.td GPUPasses.h.inc "-gen-pass-decls -name GPUConversion")
kvq_tablegen(CPUPasses.td CPUPasses.h.inc "-gen-pass-decls -name CPUConversion")
