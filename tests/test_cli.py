import os
import subprocess
import sys


def test_a_reader_that_stops_early_is_no_error():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-u", "-m", "fewfire", "recipe"]
    result = subprocess.run(command, stdout=write, stderr=subprocess.PIPE, text=True)
    os.close(write)
    assert (result.returncode, result.stderr) == (141, "")
