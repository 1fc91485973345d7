"""The CPU backend beside its peers: the figures of docs/speed.md."""

from benchmarks import ROOT

RESULTS = ROOT / "benchmarks/results/speed.json"
