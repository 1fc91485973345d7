"""Turns kernels and traced cells into machine code, and keeps that on disk."""
