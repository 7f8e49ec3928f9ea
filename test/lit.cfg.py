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
# It keeps the schedules that a developer has tuned out of the tests.
config.environment["KVQ_CACHE_DIR"] = os.path.join(config.test_exec_root, "cache")
runner_libraries = ",".join(
    os.path.join(config.llvm_library_dir, f"libmlir_{name}_utils.so")
    for name in ("runner", "c_runner")
)
config.substitutions += [
    (
        "%{run-main}",
        "kvq-opt --kvq-bufferize-for-cpu --kvq-lower-buffers-to-llvm"
        f" | mlir-runner --entry-point-result=void --shared-libs={runner_libraries}",
    ),
    ("%{source}", config.kvq_source_dir),
    ("%{build}", config.kvq_build_dir),
    ("%{python}", sys.executable),
]
if config.kvq_sanitizer_library:
    # It is not instrumented, but loads the plugin.
    config.substitutions.append(
        ("mlir-opt ", f"env LD_PRELOAD={config.kvq_sanitizer_library} mlir-opt ")
    )
if config.kvq_has_plugin:
    config.available_features.add("plugin")
