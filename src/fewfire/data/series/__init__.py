"""Data beyond one class for a clip: tables of signals, targets for each step, numbers, and windows."""
