"""Builds the site, and writes the reference pages that come from the code.

Those pages are checked in, so that the manual is whole as plain files. A test keeps them fresh.
"""

from pathlib import Path

from docs.tools import api, commands, recipe_keys

DOCS = Path(__file__).parent.parent
GENERATED = {
    DOCS / "api.md": api.index,
    DOCS / "commands.md": commands.commands,
    DOCS / "recipe-keys.md": recipe_keys.recipe_keys,
}
