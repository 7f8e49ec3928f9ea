"""Times kvq beside its peers on an NVIDIA H100."""
