"""Sphinx's settings. The pages hold no directives, so the hooks below add what the site needs."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import fewfire
from docs.tools import api
from docs.tools.markdown import REFERENCE
from docs.tools.names import MODULES

project, release = "fewfire", fewfire.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["tools"]
highlight_language = "text"
smartquotes = False  # A quoted value must stay fit to be copied.
myst_heading_anchors = 4  # They are named as a code host names them, so one link serves both.

default_role = "py:obj"  # A name between backticks in a docstring links to its entry, if it has one.
add_module_names = False
autodoc_typehints = "none"  # The docstrings give types and shapes in words.
napoleon_numpy_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

html_theme, html_title = "furo", f"fewfire {release}"
html_copy_source = html_show_copyright = False


def write_api_pages(app):
    folder = REFERENCE / "api"
    folder.mkdir(exist_ok=True)
    for module in MODULES:
        (folder / f"{module}.rst").write_text(api.module_page(module), encoding="utf-8")


def add_directives(app, name, source):
    if name == "reference/api":
        source[0] = api.index(for_site=True)
    elif name == "index":  # The sidebar follows its links, so a page that it leaves out fails the build.
        for title, part in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", source[0], re.MULTILINE):
            pages = re.findall(r"^(?:\||-|\d\.) \[.*?\]\(([\w/-]+)\.md\)", part, re.MULTILINE)
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {title}", *pages, "```", ""])


def shorten_signature(app, what, name, value, options, signature, result):
    # The settings have a page of their own, and a class with private fields is made by a function.
    if name == "fewfire.data.Settings" or re.search(r"[( ]_\w", signature or ""):
        return "(...)", result
    return signature and signature.replace("<object object>", "None"), result


def setup(app):
    app.connect("builder-inited", write_api_pages)
    app.connect("source-read", add_directives)
    app.connect("autodoc-process-signature", shorten_signature)
