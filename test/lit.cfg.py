# lit defines `config` before it runs this file.
# ruff: noqa: F821

import os
import sys

import lit.formats

config.name = "kvq"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(config.kvq_build_dir, "test")

config.environment["PATH"] = os.pathsep.join(
    [os.path.join(config.kvq_build_dir, "bin"), config.llvm_tools_dir, os.environ["PATH"]]
)
config.substitutions += [
    ("%{source}", config.kvq_source_dir),
    ("%{build}", config.kvq_build_dir),
    ("%{python}", sys.executable),
]
