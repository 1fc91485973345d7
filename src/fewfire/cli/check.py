"""`fewfire check`."""

import argparse
import json
from collections.abc import Callable
from typing import Any


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="check and time every cell and connection on this machine",
        description="Describes this machine, runs every built-in cell and connection on a device against the "
        "float64 reference, forward and backward, and times a few training steps beside a dense PyTorch "
        "loop. It exits with 1 on any mismatch.",
    )
    parser.add_argument(
        "--device", default="cpu", help="a torch device, such as cuda or mps (default: %(default)s)"
    )
    parser.add_argument(
        "--backend", choices=["cpu", "triton", "torch"],
        help="the backend to check (default: cpu on the CPU, triton on CUDA, and torch elsewhere)",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from fewfire import bench, check

    def say(line: str = "") -> None:
        if not args.json:
            print(line, flush=True)

    device, backend = check.backend_for(args.device)
    report: dict[str, Any] = {"machine": check.about(device), "backend": args.backend or backend, "cases": {}}
    _describe({**report["machine"], "backend": report["backend"]}, say)
    say("\nThe largest difference from the float64 reference, as a share of the result's size:")
    for name, case in check.CASES.items():
        found = report["cases"][name] = check.outcome(case, device, report["backend"])
        verdict = f"ok  {found['difference']:.0e}" if found["passed"] else f"FAILED: {found['cause']}"
        say(f"  {name:36}{verdict}")
    failures = sum(not found["passed"] for found in report["cases"].values())
    report["passed"] = not failures
    say(f"{len(check.CASES) - failures} of {len(check.CASES)} passed")
    if failures:  # A time for a wrong result is worth nothing.
        say("The same command with --json gives all that a bug report needs.")
    else:
        timed = bench.compare(check.TIMED, device, report["backend"])
        report["timing"] = timed.to_dict()
        sizes = f"{check.TIMED.steps} steps, batch {check.TIMED.batch}, {timed.firing:.1%} firing"
        say(f"\nA training step of {check.TIMED}, {sizes}:")
        _describe({"  fewfire": timed.sparse, "  dense loop": timed.dense}, say)
        say(f"  speed-up      {timed.speedup:.1f}x")
    if args.json:
        print(json.dumps(report, indent=2))
    return int(failures > 0)


def _describe(facts: dict[str, Any], say: Callable[[str], None]) -> None:
    for name, value in facts.items():
        text = ", ".join(f"{k} {v}" for k, v in value.items()) if isinstance(value, dict) else value
        say(f"{name.replace('_', ' '):16}{text}{' floats' * (name == 'vector_width')}")
