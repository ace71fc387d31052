"""`python -m ettap`."""

import os
import sys

if sys.path[0] == os.getcwd():  # A profile.py there must not stand for the standard library's.
    sys.path.append(sys.path.pop(0))

from ettap.cli import main

main()
