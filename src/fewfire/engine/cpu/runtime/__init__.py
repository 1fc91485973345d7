"""Runs kernels: their arguments, their memory, and the threads that share them out."""
