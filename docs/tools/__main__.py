"""Rewrites the generated pages. `make reference` runs this."""

from docs.tools import GENERATED

for file, text in GENERATED.items():
    file.write_text(text(), encoding="utf-8")
