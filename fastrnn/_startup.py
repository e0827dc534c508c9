"""Whether `import fastrnn` may put off importing the ops, which Python can from 3.15.

Importing an op registers it, and `torch.export.load` needs that, so a program gets them all at
once. Only the `fastrnn` command, whose `--help` needs no torch, imports them on first use.
"""

import os
import sys


class LazyInTheCommand:
    """A `__lazy_modules__` that holds every module in the command's process, and none elsewhere."""

    def __contains__(self, module: str) -> bool:
        program = "".join(sys.argv[:1])
        if program == "-m":  # Python is still looking for the module that it was asked to run.
            program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        return os.path.basename(program) == "fastrnn"
