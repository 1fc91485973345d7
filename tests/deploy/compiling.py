import shutil
import subprocess

import pytest

STRICT = "-std=c99 -O1 -Wall -Wextra -pedantic -Wshadow -Wdouble-promotion -Werror"
SANITISED = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def build(folder, *sources):
    """Gives a function that runs the program and returns its output. Any warning or finding fails."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, cc")
    subprocess.run(["cc", *STRICT.split(), *SANITISED.split(), *sources, "-lm"], cwd=folder, check=True)

    def run(*arguments, given=b""):
        # The leak checker cannot run under a debugger or in some containers, and nothing here has a heap.
        options = {"input": given, "capture_output": True, "env": {"ASAN_OPTIONS": "detect_leaks=0"}}
        result = subprocess.run([folder / "a.out", *arguments], **options)
        assert (result.returncode, result.stderr) == (0, b""), result.stdout[:200]
        return result.stdout

    return run
