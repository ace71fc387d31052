"""An `adb` whose phone is the folder in PHONE. Its shell runs there, with the real runner.

It follows adb's source: client/commandline.cpp for `shell`, client/file_sync_client.cpp for `push`
and `pull`, daemon/shell_service.cpp for the exit code, and transport.cpp for the choice of a
device. The file `serials` lists the devices, and each call is added to `calls`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

TMP = "/data/local/tmp"
phone, words = Path(os.environ["PHONE"]), sys.argv[1:]
root = str(phone / "tmp")
with (phone / "calls").open("a") as calls:
    print(json.dumps(words), file=calls)

wanted = os.environ.get("ANDROID_SERIAL")
if words[0] == "-s":
    _, wanted, *words = words
serials = [each for each in (phone / "serials").read_text().split() if wanted in (None, each)]
if not serials:
    sys.exit(f"adb: device '{wanted}' not found" if wanted else "adb: no devices/emulators found")
if serials[1:]:
    sys.exit("adb: more than one device/emulator")


def there(path):
    if not path.startswith(TMP):
        sys.exit(f"adb: error: {path}: Permission denied")
    return Path(root + path.removeprefix(TMP))


def copy(sources, target):
    """Into a folder that exists, each goes under its own name. Only one can be given a new one."""
    if sources[1:] and not target.is_dir():
        sys.exit(f"adb: error: target '{target}' is not a directory")
    for source in sources:
        to = target / source.name if target.is_dir() else target
        if not source.exists():
            sys.exit(f"adb: error: cannot stat '{source}': No such file or directory")
        if source.is_dir():
            shutil.copytree(source, to, dirs_exist_ok=True)
        else:
            to.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, to)


command, *rest = words
if command == "get-serialno":
    print(serials[0])
elif command == "push":
    copy(list(map(Path, rest[:-1])), there(rest[-1]))
elif command == "pull":
    copy(list(map(there, rest[:-1])), Path(rest[-1]))
elif command == "shell":  # The words are joined and not escaped, and no variable comes along.
    line, path = " ".join(rest).replace(TMP, root), f"{phone / 'bin'}:{os.defpath}"
    done = subprocess.run(["sh", "-c", line], env={"PATH": path}, cwd="/", stdout=subprocess.PIPE)
    print(done.stdout.decode().replace(root, TMP), end="")
    sys.exit(0x80 | -done.returncode if done.returncode < 0 else done.returncode)
else:
    sys.exit(f"adb: unknown command {command}")
