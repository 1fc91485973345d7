"""`fewfire bench`."""

import argparse
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time training steps beside a dense PyTorch loop",
        description="Times whole training steps (forward, backward and AdamW) of a LIF network, beside the "
        "same network as a dense PyTorch loop.",
    )
    parser.add_argument(
        "--network", action="append", type=_widths, metavar="WIDTHS",
        help="input and layer widths; may be repeated (default: 700-256-256 and 700-512-512)",
    )  # fmt: skip
    parser.add_argument("--steps", type=int, default=250, help="time steps (default: %(default)s)")
    parser.add_argument("--batch", type=int, default=64, help="samples in a batch (default: %(default)s)")
    parser.add_argument(
        "--rate", type=float, default=0.02, help="firing rate of each layer (default: %(default)s)"
    )
    parser.add_argument(
        "--input-rate", type=float, default=0.045, help="share of active inputs (default: %(default)s)"
    )
    parser.add_argument("--feed-forward", action="store_true", help="leave out the recurrent weights")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _widths(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(width) for width in text.split("-"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected widths such as 700-256-256, got {text!r}") from None


def _run(args: argparse.Namespace) -> None:
    import json

    from fewfire.bench import Workload, compare, machine

    workloads = [
        Workload(widths, args.steps, args.batch, args.input_rate, args.rate, not args.feed_forward)
        for widths in args.network or [(700, 256, 256), (700, 512, 512)]
    ]
    about = machine()
    if args.json:
        print(json.dumps({"machine": about, "results": [compare(w).to_dict() for w in workloads]}, indent=2))
        return
    print(f"{about['processor']}, {about['threads']} threads, torch {about['torch']}")
    print(f"{args.steps} steps, batch {args.batch}, {args.input_rate:.1%} of inputs active", flush=True)
    for workload in workloads:
        result = compare(workload)
        print(f"\n{workload}: {result.firing:.1%} firing, {result.listed:.1%} listed")
        print(f"  fewfire             {result.sparse}")
        print(f"  dense PyTorch loop  {result.dense}")
        print(f"  speed-up            {result.speedup:.1f}x", flush=True)
