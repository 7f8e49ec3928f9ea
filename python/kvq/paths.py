"""Where a checkout keeps what it builds."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
KVQ_COMPILE = BUILD / "bin" / "kvq-compile"
KVQ_RUN = BUILD / "bin" / "kvq-run"
RUNTIME_LIBRARY = BUILD / "lib" / "libkvq-runtime.so"
