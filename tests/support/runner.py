"""A runner that does what devices do: HOW OUTPUT COMMAND... The command is a real runner's."""

import subprocess
import sys
import time
from array import array
from pathlib import Path

how, output, *command = sys.argv[1:]
if how == "fail":
    sys.exit("ssh: no route to host")
if how == "hang":
    time.sleep(600)
if how == "silent":
    sys.exit()

subprocess.run(command, check=True)
first = Path(f"{output}-0.bin")
if how == "short":
    first.write_bytes(first.read_bytes()[:-4])
if how == "flaky":  # Every second run in this folder.
    marker = first.with_name("ran")
    if marker.exists():
        values = array("f", first.read_bytes())
        values[0] += 1
        first.write_bytes(values.tobytes())
        marker.unlink()
    else:
        marker.touch()
