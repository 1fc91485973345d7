"""Runs one benchmark on this checkout.

Each is a module with `add_arguments(parser)` and `run(args, output)`.
"""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks import ROOT

BENCHMARKS = {
    "speed": ("speed.run", "training steps beside PyTorch, JAX, snnTorch and SpikingJelly"),
    "report": ("report", "rewrites the manual's tables from the stored results"),
    "conv": ("conv.run", "convolutional networks beside SpikingJelly, PyTorch and JAX"),
    "delays": ("delays", "learned delays beside dense temporal convolutions"),
    "revision": ("revision.run", "the working tree beside a git revision"),
    "commands": ("revision.commands", "whole commands beside those of a git revision"),
    "training": ("training", "how long each built-in recipe trains"),
    "loading": ("loading", "reading data sets and making batches"),
    "accuracy": ("accuracy", "the built-in recipes, surrogates and Delta RNNs"),
    "incremental": ("incremental", "teaching new classes"),
    "checkpoint": ("checkpoint.run", "memory and time of long sequences"),
    "checkpoint-audio": ("checkpoint.audio", "training on raw waveforms in a memory budget"),
    "pipeline-speed": ("distributed.pipeline_speed", "two stages beside one process"),
    "pipeline-accuracy": ("distributed.pipeline_accuracy", "what a pipeline's delay costs"),
    "sharding": ("distributed.sharding", "bytes sent and weak scaling"),
    "stream": ("deploy.stream", "one step of a stream beside the layers and torch"),
    "cortex-m4": ("deploy.cortex_m4", "an exported spotter in an emulated microcontroller"),
    "hardware": ("hardware", "the accelerator's cycles and size"),
    "fallback": ("fallback", "the torch backend beside a plain loop"),
    "gpu": ("gpu.run", "checks and times the triton backend"),
    "gpu-compile": ("gpu.compile", "compiles the triton backend's kernels without a GPU"),
}


def main():
    listing = "\n".join(f"  {name:20}{about}" for name, (_, about) in BENCHMARKS.items())
    chooser = _parser("python -m benchmarks", f"benchmarks:\n{listing}")
    chooser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="NAME --help gives its arguments")
    name = chooser.parse_args(sys.argv[1:2] or ["--help"]).name

    # Some benchmarks set the environment up for torch, so nothing imports it before they are imported.
    sys.path.insert(0, str(ROOT / "src"))
    benchmark = importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}")
    from benchmarks.output import Output

    parser = _parser(f"python -m benchmarks {name}", benchmark.__doc__)
    benchmark.add_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the results here, as JSON")
    args = parser.parse_args(sys.argv[2:])
    output = Output(name, vars(args))
    benchmark.run(args, output)
    if args.out:
        output.save(args.out)
    if output.missed:
        sys.exit(f"missed: {'; '.join(output.missed)}")


def _parser(program, description):
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(program, description=description, formatter_class=formatter)


if __name__ == "__main__":
    main()
