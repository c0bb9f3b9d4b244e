"""With this folder on PYTHONPATH, no file can be written in the folder that the link $FULL_DISK points to."""

import errno
import os
import sys

LINK = os.environ["FULL_DISK"]


def refuse_writes(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if is_write and os.path.islink(LINK) and str(arguments[0]).startswith(os.readlink(LINK)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(arguments[0]))


sys.addaudithook(refuse_writes)
