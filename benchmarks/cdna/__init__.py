"""Counts kvq's CDNA kernels on the emulator, beside vLLM's and AMD's."""
