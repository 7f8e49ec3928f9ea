"""The commands that pip installs. Each becomes the tool of its name."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from kvq.paths import KVQ_COMPILE, KVQ_OPT, KVQ_RUN


def _become(tool: Path) -> NoReturn:
    # Python ignores this signal, and the tool would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(tool, [str(tool), *sys.argv[1:]])


def kvq_compile() -> NoReturn:
    _become(KVQ_COMPILE)


def kvq_opt() -> NoReturn:
    _become(KVQ_OPT)


def kvq_run() -> NoReturn:
    _become(KVQ_RUN)
