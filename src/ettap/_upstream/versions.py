"""The versions of ExecuTorch that ettap is for. pip is told of none, so that it replaces none."""

from importlib import metadata

from packaging.version import Version

from ettap.errors import EttapError

OLDEST, NEWEST = Version("1.5.1"), (1, 6)


def remark_on(executorch: str) -> str:
    """For a report, if it is newer than any that ettap was tested with. Too old a one raises."""
    version = Version(executorch)
    # A source build is numbered after the release that it leads to, as in 1.5.0a0+1b2c3d4.
    is_built = version.is_prerelease or version.local
    if version.release[:2] < OLDEST.release[:2] or (version < OLDEST and not is_built):
        raise EttapError(f"ettap needs executorch {OLDEST} or later. Upgrade it from {version}.")
    tested = ".".join(map(str, NEWEST))
    is_newer = version.release[:2] > NEWEST
    return f"ettap was tested with executorch up to {tested}, and this is {version}." * is_newer


def installed_remark() -> str:
    """A checkout that is only on the path has no version."""
    try:
        return remark_on(metadata.version("executorch"))
    except metadata.PackageNotFoundError:
        return ""
