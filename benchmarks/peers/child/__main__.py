"""The other end of isolation.call."""

import pickle
import pkgutil
import sys
from pathlib import Path

from peers.child import device, numpy_torch

chip, function, reply = sys.argv[1:]
device.chip = chip
sys.modules["torch"] = numpy_torch
result = pkgutil.resolve_name(function)(*pickle.load(sys.stdin.buffer))
Path(reply).write_bytes(pickle.dumps((result, device.stats())))
