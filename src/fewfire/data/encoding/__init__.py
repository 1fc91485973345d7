"""Turns recordings into steps, once, and stores them."""
