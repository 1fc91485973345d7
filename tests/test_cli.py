import os
import subprocess
import sys

from fewfire.checkpoint import forecasting


def test_a_reader_that_stops_early_is_no_error():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-u", "-m", "fewfire", "recipe"]
    result = subprocess.run(command, stdout=write, stderr=subprocess.PIPE, text=True)
    os.close(write)
    assert (result.returncode, result.stderr) == (141, "")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fewfire", "plan", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "fewfire.cli" in result.stderr
    assert not {"torch", "numpy", "pydantic"} & set(result.stderr.split())
    assert f"--chip {{{','.join(forecasting.CHIPS)}}}" in result.stdout
