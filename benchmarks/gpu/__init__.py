"""The triton backend: the checks and times that docs/how-to/gpu.md describes."""
