"""fewfire export"""

import argparse
import warnings
from typing import TYPE_CHECKING, Any

from fewfire.cli import _runs

if TYPE_CHECKING:
    from fewfire.training import Run

_MOST_LOSS = 0.01  # Of a figure that is a share, beyond which rounded weights get a warning.


def register(commands: Any) -> None:
    parser = _runs.add_command(commands, "export", _export, "write a run as C, ONNX or NIR")
    parser.add_argument("folder", metavar="RUN", help="the folder of a trained run")
    parser.add_argument("--format", choices=("c", "onnx", "nir"), default="c", help="the format (default: c)")
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder for the files")
    parser.add_argument(
        "--name", default="model", help="names the files and C's identifiers (default: model)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace files of those names")
    only_c = parser.add_argument_group("for C")
    only_c.add_argument(
        "--bits", type=int, choices=(32, 8), default=32, help="the size of a weight (default: 32)"
    )
    only_c.add_argument("--data", metavar="DIR", help="the data set to test on (default: where it was)")
    only_c.add_argument("--no-eval", action="store_true", help="do not test the exported weights")
    parser.set_defaults(device="cpu", backend="auto")


def _export(arguments: argparse.Namespace) -> None:
    from fewfire import deploy, training

    if arguments.format != "c" and (arguments.bits != 32 or arguments.data):
        raise ValueError("--bits and --data are for --format c")
    run, folder = _runs.load(arguments), deploy.named(arguments.out)
    file = folder / f"{deploy.check_name(arguments.name)}.{arguments.format}"
    if arguments.format == "c":
        _to_c(run, arguments)
    elif arguments.format == "onnx":
        deploy.to_onnx(run, file, overwrite=arguments.overwrite)
        _runs.say(f"wrote {file}: one step of the model, which takes encoded inputs")
    else:
        training.export_nir(run, file, arguments.overwrite)
        _runs.say(f"wrote {file}: the model, which takes encoded inputs")


def _to_c(run: "Run", arguments: argparse.Namespace) -> None:
    from fewfire import deploy, training

    name, bits = arguments.name, arguments.bits
    size = deploy.to_c(run, arguments.out, name, bits, overwrite=arguments.overwrite)
    _runs.say(f"wrote {name}.h, {name}.c and the test main.c to {arguments.out}")
    _runs.say(f"flash: {size.flash:,} bytes of tables, and the code")
    _runs.say(f"RAM: {size.ram:,} bytes of state, and the stack")
    _runs.say(f"operations: {size.operations:,} multiply-adds a step with every unit active")
    if arguments.no_eval:
        return
    try:
        checked = training.check_export(run, bits, arguments.data)
    except (OSError, ValueError) as error:
        if arguments.data:
            raise ValueError(f"the export is complete, but it was not tested: {error}") from None
        _runs.say(f"not tested: {error}")
        return
    if checked is None:
        _runs.say("not tested: no test data is at hand; name it with --data")
        return
    share = checked.operations / size.operations
    _runs.say(f"operations: {checked.operations:,.0f} in a mean step of the test data, which is {share:.1%}")
    for title, result in ("trained", checked.trained), (f"exported, {bits} bits", checked.exported):
        _runs.say(_runs.headline(f"{title}: test", run.task, result.metrics, result.samples, None))
    for figure in run.task.figures if bits == 8 else ():
        before, after = checked.trained.metrics.get(figure.name), checked.exported.metrics.get(figure.name)
        if not figure.headline or "%" not in figure.format or before is None or after is None:
            continue
        if (loss := round(before - after if figure.higher else after - before, 6)) > _MOST_LOSS:
            warnings.warn(f"8 bits cost {100 * loss:.1f} points of {figure.title}", stacklevel=1)
