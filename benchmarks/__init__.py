"""The measurements behind the figures in docs/. `python -m benchmarks` lists them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
