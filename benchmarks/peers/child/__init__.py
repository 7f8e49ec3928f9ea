"""What runs in the child process, where the peers are importable."""
