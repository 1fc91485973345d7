"""Continuous sound for a spotter, made from clips of words and recordings of noise."""
