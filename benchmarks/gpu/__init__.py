"""The triton backend: the figures of docs/gpu.md."""
