"""kvq.compile and its cache, pipelines and diagnostics."""

import filecmp
import os
import pickle
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import kvq
from Embedding.outside import run
from kvq._extensions import compiler as native
from kvq.compiler import cached_bundle
from kvq.paths import COMPILER_LIBRARY, EXTENSIONS, KVQ_OPT, ROOT, RUNTIME_LIBRARY
from kvq_testing import kvq_compile, read_tree

CONFIG = kvq.Config("ultraquant_4bit", "aos", head_dim=64, q_heads=4, kv_heads=1, block_size=16)
EXAMPLE = ROOT / "examples" / "qwen3_8.mlir"
ROTATION = """
func.func @turn(%x: tensor<?x1x64xf32>) -> tensor<?x1x64xf32> {
  %y = kvq.rotate %x by(#kvq.hadamard) : tensor<?x1x64xf32> -> tensor<?x1x64xf32>
  return %y : tensor<?x1x64xf32>
}
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KVQ_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    """The options of each call that reaches the compiler."""
    calls, compile_ = [], native.compile

    def counted(source, options):
        calls.append(options)
        return compile_(source, options)

    monkeypatch.setattr(native, "compile", counted)
    return calls


def assert_same_bundle(actual, expected):
    names = sorted(os.listdir(expected))
    assert len(names) == 2
    assert filecmp.cmpfiles(actual, expected, names, shallow=False) == (names, [], [])


def test_one_process_compiles_for_every_chip_what_the_tool_does(tmp_path):
    parts = {"value": kvq.formats.Uniform(4), "key_rotation": kvq.formats.Hadamard(seed=3)}
    config = replace(CONFIG, sinks=True, soft_cap=30.0, window=100, **parts)
    for chip in ("cpu", "gfx942", "sm_90", "gfx950"):
        kvq_compile(*config.flags(), f"--chip={chip}", "-o", tmp_path / chip)
        assert_same_bundle(kvq.compile(config, chip), tmp_path / chip)


def test_text_path_and_bytecode_are_one_program(tmp_path, compilations):
    (tmp_path / "turn.mlir").write_text(ROTATION)
    run(KVQ_OPT, "turn.mlir", "--emit-bytecode", "-o", "turn.mlirbc", cwd=tmp_path)
    folder = kvq.compile(ROTATION, "cpu")
    assert kvq.compile(tmp_path / "turn.mlir", "cpu") == folder
    assert len(compilations) == 1
    assert_same_bundle(kvq.compile((tmp_path / "turn.mlirbc").read_bytes(), "cpu"), folder)


def test_the_key_covers_the_program_the_options_and_the_compiler(tmp_path, monkeypatch):
    path = tmp_path / "turn.mlir"
    path.write_text(ROTATION)
    folders = [kvq.compile(path, "cpu"), kvq.compile(path, "cpu", splits=2)]
    monkeypatch.setattr(native, "DIGEST", "another")
    folders.append(kvq.compile(path, "cpu"))
    path.write_text(ROTATION.replace("@turn", "@spin"))
    folders.append(kvq.compile(path, "cpu"))
    assert len(set(folders)) == 4
    assert kvq.Bundle(folders[-1]).manifest["entries"][0]["name"] == "spin"


def test_the_digest_follows_the_librarys_build_id(tmp_path):
    library = COMPILER_LIBRARY
    build_id = bytes.fromhex(re.search(r"Build ID: (\w+)", run("readelf", "-n", library))[1])
    other = tmp_path / "lib" / library.name
    other.parent.mkdir()
    other.write_bytes(library.read_bytes().replace(build_id, build_id[::-1], 1))
    other.with_name(RUNTIME_LIBRARY.name).symlink_to(RUNTIME_LIBRARY)
    script = "from kvq._extensions import compiler; print(compiler.DIGEST)"
    assert run(sys.executable, "-c", script).strip() == native.DIGEST
    preloaded = os.environ | {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {other}"}
    assert run(sys.executable, "-c", script, env=preloaded).strip() != native.DIGEST
    other.unlink()


def test_a_kept_bundle_is_rebuilt_when_the_compiler_changes(tmp_path, monkeypatch):
    folder = cached_bundle(CONFIG, "cpu", tmp_path)
    (folder / "mark").touch()
    assert (cached_bundle(CONFIG, "cpu", tmp_path) / "mark").exists()
    monkeypatch.setattr(native, "DIGEST", "another")
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: cached_bundle(CONFIG, "cpu", tmp_path), range(2))) == {folder}
    assert not (folder / "mark").exists()
    assert kvq.Bundle(folder).chip == "cpu"


def test_where_the_cache_lies(tmp_path, cache, monkeypatch):
    assert kvq.compile(ROTATION, "cpu", cache=tmp_path / "mine").parent == tmp_path / "mine"
    assert kvq.compile(ROTATION, "cpu").parent == cache
    monkeypatch.delenv("KVQ_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert kvq.compile(ROTATION, "cpu").parent == tmp_path / "kvq"


def test_a_racer_that_loses_takes_the_winners_bundle(cache, monkeypatch):
    compile_ = native.compile

    def overtaken(source, options):
        run(sys.executable, "-c", f"import kvq; kvq.compile({ROTATION!r}, 'cpu')")
        (winner,) = cache.glob("[!.]*")
        (winner / "mark").touch()
        return compile_(source, options)

    monkeypatch.setattr(native, "compile", overtaken)
    folder = kvq.compile(ROTATION, "cpu")
    assert (folder / "mark").exists()
    assert list(cache.iterdir()) == [folder]


def test_threads_and_processes_share_a_cache(cache):
    script = f"import kvq; f = kvq.compile({ROTATION!r}, 'cpu'); kvq.Bundle(f)['turn']; print(f)"
    with ThreadPoolExecutor(7) as pool:
        processes = [pool.submit(run, sys.executable, "-c", script) for _ in range(3)]
        threads = [pool.submit(kvq.compile, ROTATION, "cpu") for _ in range(4)]
    (folder,) = cache.iterdir()
    assert {str(job.result()).strip() for job in processes + threads} == {str(folder)}


def test_an_error_has_its_place_and_leaves_nothing(tmp_path, cache):
    path = tmp_path / "wrong.mlir"
    path.write_text(ROTATION.replace("return %y : tensor<?x1x64xf32>", "return %y : i32"))
    with pytest.raises(kvq.CompileError, match=r"wrong.mlir:4:10: error(.|\n)*return %y") as caught:
        kvq.compile(path, "cpu")
    error, note = pickle.loads(pickle.dumps(caught.value)).diagnostics
    assert (error.severity, error.file, error.line) == (kvq.Severity.ERROR, str(path), 4)
    assert (note.severity, note.line) == (kvq.Severity.NOTE, 3)
    assert not list(cache.iterdir())


def test_a_warning_is_a_python_warning_each_time(compilations):
    messages = []
    for _ in range(2):
        with pytest.warns(kvq.CompileWarning, match="spill") as caught:
            kvq.compile(EXAMPLE, "gfx950", pipeline_options="waves=16")
        assert caught[0].filename == __file__
        messages.append([str(warning.message) for warning in caught])
    assert messages[0] == messages[1]
    assert len(compilations) == 1


DAMAGE = {
    "emptied": lambda folder: [path.unlink() for path in folder.iterdir()],
    "no code": lambda folder: (folder / "kernels.so").unlink(),
    "short code": lambda folder: os.truncate(folder / "kernels.so", 100),
    "empty manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
    "a file": lambda folder: (shutil.rmtree(folder), folder.touch()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_bundle_is_compiled_again(damage, tmp_path):
    for keep in (kvq.compile, lambda *request: cached_bundle(*request, tmp_path / "kept")):
        folder = keep(ROTATION, "cpu")
        before = read_tree(folder)
        DAMAGE[damage](folder)
        assert read_tree(keep(ROTATION, "cpu")) == before


def test_folders_may_be_text_and_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KVQ_CACHE_DIR", "~/a")
    (tmp_path / "turn.mlir").write_text(ROTATION)
    assert kvq.compile(Path("~/turn.mlir"), "cpu").parent == tmp_path / "a"
    assert kvq.compile(ROTATION, "cpu", cache="~/b").parent == tmp_path / "b"
    folder = cached_bundle(ROTATION, "cpu", "~/c")
    assert folder.parent == tmp_path / "c"
    assert kvq.Bundle(f"~/c/{folder.name}").chip == "cpu"


def test_with_no_usable_home_the_error_names_the_way_out(tmp_path, monkeypatch):
    for name in ("KVQ_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    with pytest.raises(NotADirectoryError, match="set KVQ_CACHE_DIR to a writable folder"):
        kvq.compile(ROTATION, "cpu")
    # A container's user may be in no password file.
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.raises(OSError, match="got none; set KVQ_CACHE_DIR"):
        kvq.compile(ROTATION, "cpu")


REFUSALS = [
    (lambda: kvq.compile(CONFIG, "gfx90a"), kvq.CompileError, "but got 'gfx90a'"),
    (lambda: kvq.compile(replace(CONFIG, head_dim=6.5), "cpu"), kvq.CompileError, "64-bit integer"),
    (lambda: kvq.compile(replace(CONFIG, splits=2), "cpu", splits=3), ValueError, "splits=2, got"),
    (lambda: kvq.compile(CONFIG, "cpu\0x"), ValueError, "no null character"),
    (lambda: kvq.compile(str(EXAMPLE), "cpu"), TypeError, "or a pathlib.Path"),
    (lambda: kvq.compile(EXAMPLE.with_stem("absent"), "cpu"), FileNotFoundError, "absent.mlir"),
    (lambda: kvq.compile(b"\xff", "cpu"), kvq.CompileError, "unexpected character"),
    (lambda: kvq.compile("", "cpu"), kvq.CompileError, "at least one public function"),
    (lambda: kvq.compile(None, "cpu"), TypeError, "got NoneType"),
    (lambda: kvq.emit(CONFIG, "cpu", "tile"), kvq.CompileError, "but got 'tile'"),
    (lambda: kvq.emit(CONFIG, "sm_90", "tile", pipeline_options="a=1"), kvq.CompileError, "'a=1'"),
    (lambda: kvq.run_pipeline(ROTATION, "polish"), kvq.CompileError, "'polish' does not refer"),
    (lambda: kvq.run_pipeline(ROTATION, "kvq-to-rocdl"), kvq.CompileError, "expected chip"),
    (lambda: kvq.run_pipeline('"a.b"() : () -> ()', "cse"), kvq.CompileError, "unregistered"),
]


@pytest.mark.parametrize(("call", "kind", "phrase"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusal(call, kind, phrase):
    with pytest.raises(kind, match=re.escape(phrase)):
        call()


@pytest.mark.parametrize(
    "pipeline",
    [
        "kvq-fuse-rotation,func.func(cse)",
        "convert-kvq-to-linalg,canonicalize",
        "kvq-to-nvvm{chip=sm_90}",
    ],
)
def test_pipelines_give_what_kvq_opt_gives(pipeline):
    graph = kvq.emit(ROOT / "examples/qwen3_8.mlir", "cpu", "graph")
    anchored = f"builtin.module({pipeline})"
    expected = run(KVQ_OPT, f"--pass-pipeline={anchored}", input=graph).strip()
    assert expected != graph.strip()
    assert kvq.run_pipeline(graph, pipeline).strip() == expected
    assert kvq.run_pipeline(graph, anchored).strip() == expected


def test_unregistered_dialects_on_request():
    assert '"a.b"' in kvq.run_pipeline('"a.b"() : () -> ()', "", allow_unregistered_dialects=True)


def test_a_machine_with_only_the_runtime(tmp_path, monkeypatch):
    monkeypatch.delenv("KVQ_BUILD_DIR", raising=False)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "python" / "kvq", tmp_path / "python" / "kvq", ignore=ignored)
    shutil.copy(EXTENSIONS / "_runtime.abi3.so", tmp_path / "python" / "kvq")
    monkeypatch.setenv("KVQ_RUNTIME_LIBRARY", str(shutil.copy(RUNTIME_LIBRARY, tmp_path)))
    cached_bundle(CONFIG, "cpu", tmp_path / "bundles")
    script = f"""
import pathlib, kvq
from kvq.compiler import Config, cached_bundle
from kvq.workload import random_batch
bundle = kvq.Bundle(cached_bundle({CONFIG!r}, "cpu", pathlib.Path("../bundles")))
print(bundle["store"].run(random_batch({CONFIG!r}, [5]))["cache"].any())
kvq.compile({CONFIG!r}, "cpu")
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path / "python", capture_output=True, text=True)
    assert result.stdout == "True\n"
    assert "KvqError: expected kvq's compiler for Python" in result.stderr
