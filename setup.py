"""Installs ettap.pth beside the package, which pyproject.toml cannot ask for.

By it a watched command's Python processes find ettap, even with -I or a PYTHONPATH of their own.
"""

from setuptools import Command, setup


class InstallBesideThePackage(Command):
    """Takes the place of `install_headers`, which wheels and editable installs both run."""

    def initialize_options(self):
        pass

    def finalize_options(self):
        pass

    def run(self):
        folder = self.get_finalized_command("install").install_lib
        self.mkpath(folder)
        self.copy_file("src/ettap.pth", folder)


setup(headers=["src/ettap.pth"], cmdclass={"install_headers": InstallBesideThePackage})
