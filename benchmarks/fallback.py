"""Times the torch backend, which a device without kernels falls back to, beside a plain PyTorch loop.

    python -m benchmarks fallback [--device mps]

Both take whole training steps, from spikes that are already on the device. The smallest network shows the
cost of calling operators, which is most of a GPU's time at any size.
"""

from fewfire.bench import Workload, compare

WORKLOADS = [
    Workload((700, 256, 256), steps=100, batch=32),
    Workload((700, 256, 256), steps=100, batch=32, recurrent=False),
    Workload((140, 128, 128), steps=100, batch=32, adaptive=True),
    Workload((32, 32, 32), steps=100, batch=4),
]


def add_arguments(parser):
    parser.add_argument("--device", default="cpu")


def run(args, output):
    add = output.table(
        {"Network": "", "Batch": "", "fewfire, ms": ".1f", "Loop, ms": ".1f", "Speed-up": ".2f"}
    )
    for workload in WORKLOADS:
        found = compare(workload, args.device, "torch")
        add(str(workload), workload.batch, found.sparse, found.dense, found.speedup)
        output.target(f"{workload} is no slower than the loop", found.speedup >= 1)
