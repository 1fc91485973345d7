"""The core as Verilog."""

import re

from fewfire.hardware._config import Config

MODULE = "fewfire_core"

# Generated code leans on Verilog's implicit widths and on full case coverage, which Verilator lints.
_LINT_RULES = ("WIDTH", "CASEINCOMPLETE")
_DOTTED_MODULE = re.compile(rf"\\({MODULE}\.\S+)")
_MEMORY_CONTENTS = re.compile(r"^ *initial begin\n(?: *\S+ ?\[\d+\] = \d+'h\w+;\n)+ *end\n", re.MULTILINE)


def to_verilog(config: Config | None = None) -> str:
    """Gives the core as Verilog. It needs the extra `hardware`.

    Args:
        config: The sizes of the core. The default is `Config()`.

    Returns:
        The text of one self-contained Verilog-2005 file, whose top module is `fewfire_core`.

    Example:
        >>> from pathlib import Path
        >>> written = Path("core.v").write_text(ff.hardware.to_verilog(ff.hardware.Config(lanes=4)))
    """
    from fewfire.hardware._rtl import build_core  # noqa: I001 - first, as it names the extra that is missing
    from amaranth.back import verilog

    config = config or Config()
    text = verilog.convert(build_core(config), name=MODULE, emit_src=False, strip_internal_attrs=True)
    # Amaranth gives every memory initial contents. The core needs none, and an SRAM macro has none.
    text = _MEMORY_CONTENTS.sub("", text)
    text = _DOTTED_MODULE.sub(lambda name: name[1].replace(".", "_"), text)
    off, on = ("".join(f"/* verilator lint_{to} {rule} */\n" for rule in _LINT_RULES) for to in ("off", "on"))
    return f"// fewfire's Delta RNN training core: {config}\n{off}{text}{on}"
