"""Writing and reading a recording's file, and deciding whether its code may run."""

import hashlib
import hmac
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import pydantic

from ettap._cache import account_key
from ettap._files import StrPath, existing
from ettap._limits import RECORDING
from ettap.errors import EttapError, first_line
from ettap.recording.format import FORMAT, VERSION, StoredLowering, has_the_mark
from ettap.workers import serializer

_LOWERINGS = pydantic.TypeAdapter(list[StoredLowering])


@dataclass(frozen=True)
class FileContent:
    """A recording's file, checked and mapped. None of its code has run."""

    name: str
    digest: str
    lowerings: list[StoredLowering]


def write(lowerings: Iterable[StoredLowering], path: Path, key: bytes | None) -> None:
    """The code is signed with `key`, if there is one."""
    signed = [replace(each, signature=_signature(each, key)) if key else each for each in lowerings]
    data = _LOWERINGS.dump_python(signed, warnings=False)
    serializer.write({"format": FORMAT, "version": VERSION, "lowerings": data}, path)
    RECORDING.check(path.stat().st_size, "The recording")


def read(path: StrPath) -> FileContent:
    file = existing(path, "recording", RECORDING, kinds=["recording"])
    if not has_the_mark(file):
        raise EttapError(
            f"{str(file)!r} is no ettap recording, whatever its name. Give a file that "
            "`ettap record` or `captured.save` wrote."
        )
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            if any(each.compress_type != zipfile.ZIP_STORED for each in entries):
                raise ValueError("it has been packed anew")
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        content = serializer.read(file)
        if content["version"] != VERSION:
            raise EttapError(
                f"{str(file)!r} has format version {content['version']!r}, and this ettap reads "
                f"up to version {VERSION}. Upgrade ettap."
            )
        lowerings = _LOWERINGS.validate_python(content["lowerings"])
    except EttapError:
        raise
    except Exception as error:
        raise EttapError(
            f"The recording {str(file)!r} is damaged or cut short ({first_line(error)}). Copy it "
            "again, or record again."
        ) from error
    facts = [(each.CRC, each.file_size) for each in entries], [each.signature for each in lowerings]
    return FileContent(str(file), hashlib.sha256(repr(facts).encode()).hexdigest(), lowerings)


def is_of_this_account(lowering: StoredLowering) -> bool:
    key = account_key(create=False)
    return bool(
        key and hmac.compare_digest(_signature(lowering, key).encode(), lowering.signature.encode())
    )


def _signature(lowering: StoredLowering, key: bytes) -> str:
    signature = hmac.new(key, digestmod="sha256")
    for section, data in lowering.code.items():
        signature.update(repr((section, len(data))).encode())
        signature.update(data.numpy().data)
    return signature.hexdigest()
