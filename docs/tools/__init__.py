"""Builds the site, and writes the reference pages that come from the code.

Those pages are checked in, so that the manual is whole as plain files. A test keeps them fresh.
"""

from docs.tools import api, commands, recipe_keys
from docs.tools.markdown import REFERENCE

GENERATED = {
    REFERENCE / "api.md": api.index,
    REFERENCE / "commands.md": commands.commands,
    REFERENCE / "recipe-keys.md": recipe_keys.recipe_keys,
}
