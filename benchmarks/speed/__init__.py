"""The CPU backend beside its peers: the figures of docs/how-it-works/speed.md."""

from benchmarks import ROOT

RESULTS = ROOT / "benchmarks/results/speed.json"
