"""An fsspec store that, like SFTP, has real folders. `SCHEME` and a local path make a URL."""

import fsspec
from fsspec.implementations.local import LocalFileSystem

SCHEME = "realfolders://"


class RealFolders(LocalFileSystem):
    """A file needs its folder, and a folder outlasts its files."""

    protocol = "realfolders"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix(SCHEME))


fsspec.register_implementation("realfolders", RealFolders, clobber=True)
