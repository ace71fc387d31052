"""The `ettap` command. torch is imported only once there is work to do."""

from ettap.devtools.cli.commands import app

__all__ = ["app", "main"]


def main() -> None:
    app(prog_name="ettap")
