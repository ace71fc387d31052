"""On PYTHONPATH, this takes from every Python process what Windows does not have."""

import os
import signal

for name in ("fork", "forkpty", "pread", "preadv", "setsid", "killpg", "getpgid"):
    vars(os).pop(name, None)
for name in ("SIGALRM", "setitimer", "alarm"):
    vars(signal).pop(name, None)
