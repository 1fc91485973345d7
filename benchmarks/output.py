"""A benchmark's results: printed as Markdown tables as they come, and kept as numbers."""

import json

from fewfire.bench.timing import Spread, machine


class Output:
    def __init__(self, benchmark, arguments):
        self.missed = []
        self.data = {"version": 1, "benchmark": benchmark, "arguments": arguments}
        self.data |= {"tables": [], "printed": []}

    def table(self, columns):
        """Starts a table, and gives the function that adds a row to it.

        `columns` maps each heading to the format of its numbers, such as ".1%".
        """
        rows, lines = [], [_line(columns), f"{'|---' * len(columns)}|"]
        self.data["tables"].append(rows)
        self.data["printed"].append(lines)
        print("", *lines, sep="\n")

        def add(*values):
            rows.append(dict(zip(columns, values, strict=True)))
            lines.append(_line(map(_cell, values, columns.values())))
            print(lines[-1], flush=True)

        return add

    def target(self, name, is_met):
        """A missed target makes the command fail, once all is measured."""
        if not is_met:
            self.missed.append(name)

    def save(self, path):
        data = {"machine": machine()} | self.data | {"missed": self.missed}
        path.write_text(json.dumps(plain(data), indent=1, default=str) + "\n")


def plain(value):
    """Named tuples become dictionaries, which JSON would otherwise write as bare lists."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def _line(cells):
    return f"| {' | '.join(cells)} |"


def _cell(value, spec):
    if isinstance(value, Spread):
        return f"{value.median:{spec}} ({value.low:{spec}}-{value.high:{spec}})"
    if isinstance(value, list | tuple):
        return ", ".join(_cell(each, spec) for each in value)
    return "" if value is None else format(value, spec)
