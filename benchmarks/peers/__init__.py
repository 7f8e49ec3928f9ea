"""Runs other projects' kernels on kvq's emulator."""
