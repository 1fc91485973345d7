"""Plots as images, and templates as pages that need no other file."""

import base64
import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fewfire._words import counted

PLOT = (3.4, 2.6)  # Inches, such that three plots fill the page's width.
WIDE = (10.5, 2.2)
_STYLE: Any = {
    "svg.fonttype": "none",  # The browser sets the text, and has glyphs for every script.
    "svg.hashsalt": "fewfire",  # Without it, the identifiers in an SVG differ each time.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def fill(template: str, **values: Any) -> str:
    """One of the templates beside this file. Every value is escaped, so a user's text stays text."""
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"percent": "{:.1%}".format, "whole": "{:,.0f}".format, "counted": counted}
    return environment.get_template(template).render(values)


def image(inches: tuple[float, float], plot: Callable[..., Any], *arguments: Any) -> str:
    """An SVG address for an <img>, in which a browser runs nothing."""
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import TightLayoutEngine

    content = io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(inches)
        plot(*arguments, ax=figure.subplots())
        # A figure that lays itself out is measured twice and drawn twice.
        TightLayoutEngine(pad=0.4).execute(figure)
        figure.savefig(content, format="svg", dpi=200, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()
