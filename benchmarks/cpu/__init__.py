"""Times kvq on the cpu beside PyTorch and Transformers."""
