"""torch.ops.kvq on the cpu and on one GPU: emulated, or with --hardware real."""

import contextvars
import functools
import io
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import kvq.torch
from batch_checks import assert_stored, assert_within, expected_attention, fill_cache
from Hosts.host_testing import CONFIG, LENGTHS, PREFILL, VARIANT, batch_for
from kvq import CompileError, KvqError, reference
from kvq.formats import Float, Format
from kvq.workload import random_batch

OPTIONAL_TENSORS = ("query_start_loc", "sinks", "chunk_key", "chunk_value")
ops = torch.ops.kvq
FORMAT = str(CONFIG.format)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


def to_torch(batch, device="cpu"):
    def convert(array):
        if array.dtype == ml_dtypes.bfloat16:
            return convert(array.view(np.int16)).view(torch.bfloat16)
        return torch.tensor(array, device=device)

    return {name: convert(array) for name, array in batch.items()}


def to_numpy(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).cpu().numpy()


def store_arguments(tensors, config=CONFIG):
    names = ("cache", "key", "value", "slot_mapping")
    return {name: tensors[name] for name in names} | {"format": str(config.format)}


def attention_arguments(tensors, config=CONFIG):
    names = ("query", "cache", "block_table", "seq_lens", *OPTIONAL_TENSORS)
    options = {name: getattr(config, name) for name in ("max_query_len", "window", "soft_cap")}
    given = {name: tensors[name] for name in names if name in tensors}
    return given | options | {"format": str(config.format)}


def filled_batch(config=CONFIG, lengths=LENGTHS):
    return fill_cache(config, batch_for(config, lengths))


def step(cache, key, value, slot_mapping, query, block_table, seq_lens):
    ops.store_(cache, key, value, slot_mapping, FORMAT)
    return ops.paged_attention(query, cache, block_table, seq_lens, FORMAT)


def test_a_latent_is_stored_loaded_and_attended_sparsely(device):
    config = replace(CONFIG, head_dim=160, value_dim=128, latent=True, sparse=True)
    batch = random_batch(config, [40, 0, 7])
    tensors, text = to_torch(batch, device), str(config.format)
    ops.store_(**store_arguments(tensors, config))
    cache = to_numpy(tensors["cache"])
    assert_stored(config, batch, batch["cache"], cache)
    inputs = tensors["query"], tensors["cache"], tensors["slots"], text
    output, lse = ops.sparse_attention_with_lse(*inputs, value_dim=128)
    assert_within(to_numpy(output), reference.attention_of(config, batch | {"cache": cache}))
    assert lse.isneginf().all(1).tolist() == [False, True, False]
    assert torch.equal(ops.sparse_attention(*inputs, value_dim=128), output)
    loaded = ops.load(tensors["cache"], tensors["slot_mapping"], text, 160, value_dim=128)
    expected = reference.load(config.format, 160, cache, batch["slot_mapping"], 128)
    for actual, wanted in zip(loaded, expected, strict=True):
        np.testing.assert_allclose(to_numpy(actual), wanted, atol=5e-3)


def check_step(function, batch, device, config=CONFIG):
    tensors = to_torch(batch, device)
    output = function(**tensors)
    cache = to_numpy(tensors["cache"])
    assert_stored(config, batch, batch["cache"], cache)
    assert output.dtype == tensors["query"].dtype
    assert_within(to_numpy(output), expected_attention(config, batch | {"cache": cache}))


@pytest.mark.parametrize(
    "config",
    [CONFIG, VARIANT, PREFILL, replace(CONFIG, preset="fp8", layout="aos", dtype="f16")],
    ids=str,
)
def test_a_step_matches_the_reference(device, config):
    def eager(**tensors):
        assert ops.store_(**store_arguments(tensors, config)) is None
        return ops.paged_attention(**attention_arguments(tensors, config))

    check_step(eager, batch_for(config), device, config)


def test_store_returns_a_new_cache(device):
    batch = random_batch(CONFIG, LENGTHS)
    batch["cache"][...] = 7
    tensors = to_torch(batch, device)
    assert_stored(CONFIG, batch, batch["cache"], to_numpy(ops.store(**store_arguments(tensors))))
    assert (tensors["cache"] == 7).all()


def test_load_gives_what_the_slots_decode_to(device):
    batch = filled_batch()
    tensors = to_torch(batch, device)
    loaded = ops.load(tensors["cache"], tensors["slot_mapping"], FORMAT, CONFIG.head_dim)
    expected = reference.load(CONFIG.format, CONFIG.head_dim, batch["cache"], batch["slot_mapping"])
    for actual, rows in zip(loaded, expected, strict=True):
        np.testing.assert_allclose(to_numpy(actual), rows, atol=1e-5)


def test_a_repeated_call_is_bound_once_and_reads_its_own_tensors(device):
    check_step(step, random_batch(CONFIG, LENGTHS), device)
    with mock.patch("kvq.torch.ops.BoundCall", side_effect=AssertionError):
        check_step(step, random_batch(CONFIG, LENGTHS, seed=1), device)


def test_a_backward_pass_is_refused():
    rows = torch.zeros(1, 1, 64, requires_grad=True)
    with pytest.raises(RuntimeError, match="have no gradients"):
        ops.rotate(rows).sum().backward()


def test_a_format_may_name_a_preset():
    arguments = store_arguments(to_torch(random_batch(CONFIG, LENGTHS)))
    named = '#kvq.format<preset = "turboquant_4bit_nc", layout = soa>'
    assert ops.store(**arguments | {"format": named}).equal(ops.store(**arguments))


def test_scale_and_out_dtype(device):
    batch = filled_batch()
    arguments = attention_arguments(to_torch(batch, device))
    output = ops.paged_attention(**arguments, scale=1 / 32, out_dtype=torch.float32)
    assert output.dtype == torch.float32
    quarter = {"query": batch["query"].astype(np.float64) / 4}
    assert_within(to_numpy(output), expected_attention(CONFIG, batch | quarter))


def test_separate_rotations_equal_the_built_in_ones(device):
    config = replace(CONFIG, value_rotation=PREFILL.value_rotation)
    seeded = f"#kvq.{config.value_rotation}"

    def unfused(key, value, query, **tensors):
        tensors |= {"key": ops.rotate(key), "query": ops.rotate(query)}
        tensors["value"] = ops.rotate(value, seeded)
        ops.store_(**store_arguments(tensors, config), rotate_key=False, rotate_value=False)
        options = {"rotate_query": False, "unrotate_output": False}
        output = ops.paged_attention(**attention_arguments(tensors, config), **options)
        return ops.rotate(output, seeded, inverse=True, out_dtype=query.dtype)

    check_step(unfused, batch_for(config), device, config)


def test_rotate_multiplies_by_the_hadamard_matrix(device):
    matrix = torch.ones(1, 1)
    for _ in range(6):
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2), matrix)
    rows = to_torch(random_batch(CONFIG, LENGTHS), device)["key"]
    rotated = ops.rotate(rows)
    torch.testing.assert_close(rotated.cpu(), rows.cpu().float() @ matrix)
    torch.testing.assert_close(ops.rotate(rotated, inverse=True, out_dtype=rows.dtype), rows)


def test_merged_parts_equal_the_whole(device):
    batch = filled_batch(lengths=[45, 3, 0])
    whole = attention_arguments(to_torch(batch, device))
    lengths, table = whole["seq_lens"], whole["block_table"]
    first = whole | {"seq_lens": lengths.clamp(max=16)}
    rest = whole | {"seq_lens": (lengths - 16).clamp(min=0), "block_table": table[:, 1:]}
    parts = [*ops.paged_attention_with_lse(**first), *ops.paged_attention_with_lse(**rest)]
    assert parts[3][1:].isneginf().all()
    parts[2][1:] = torch.nan

    output, lse = ops.merge_attention(*parts)
    assert_within(to_numpy(output), expected_attention(CONFIG, batch))
    expected = ops.paged_attention_with_lse(**whole)[1]
    torch.testing.assert_close(lse, expected, rtol=0, atol=6e-3)


def test_merge_takes_a_log_sum_exp_of_plus_infinity_as_empty(device):
    rows, lse = torch.randn(2, 4, 64, device=device), torch.randn(2, 4, device=device)
    empty = torch.full_like(rows, torch.nan), torch.full_like(lse, torch.inf)
    for parts in ((rows, lse, *empty), (*empty, rows, lse)):
        torch.testing.assert_close(ops.merge_attention(*parts), (rows, lse))
    output, lse = ops.merge_attention(*empty, *empty)
    assert not output.any()
    assert lse.isneginf().all()


def test_rows_that_no_sequence_owns_are_empty(device):
    arguments = attention_arguments(to_torch(filled_batch(VARIANT), device), VARIANT)
    unpadded, unpadded_lse = ops.paged_attention_with_lse(**arguments)
    arguments["query"] = arguments["query"].repeat(2, 1, 1)
    output, lse = ops.paged_attention_with_lse(**arguments)
    assert output.equal(torch.cat([unpadded, torch.zeros_like(unpadded)]))
    assert lse.equal(torch.cat([unpadded_lse, torch.full_like(unpadded_lse, -torch.inf)]))


@pytest.mark.parametrize(
    "scatter",
    [
        lambda t: torch.stack([t, t], dim=1)[:, 0],
        lambda t: torch.stack([t, t], dim=-1)[..., 0],
        lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    ],
    ids=["outer stride", "last stride", "odd address"],
)
def test_inputs_may_be_views(device, scatter):
    def on_views(cache, **tensors):
        return step(cache, **{name: scatter(tensor) for name, tensor in tensors.items()})

    check_step(on_views, random_batch(CONFIG, LENGTHS), device)


def test_a_new_thread_may_launch(device):
    def in_a_thread(**tensors):
        step(**tensors | {"cache": tensors["cache"].clone()})
        with ThreadPoolExecutor() as pool:
            return pool.submit(contextvars.copy_context().run, step, **tensors).result()

    check_step(in_a_thread, random_batch(CONFIG, LENGTHS), device)


def test_threads_share_the_emulated_kernels():
    def work(seed):
        with kvq.torch.emulate("gfx950"):
            check_step(step, random_batch(CONFIG, LENGTHS, seed=seed), "cpu")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))


def test_an_empty_batch(device):
    tensors = to_torch(random_batch(CONFIG, LENGTHS), device)
    empty = {name: tensor[:0] for name, tensor in tensors.items()} | {"cache": tensors["cache"]}
    assert step(**empty).shape == (0, 8, 64)
    assert not tensors["cache"].any()


@pytest.mark.parametrize(
    "name",
    ["store", "store_", "paged_attention", "paged_attention_with_lse", "merge_attention", "rotate"],
)
def test_opcheck(name, pytestconfig):
    device = "cuda" if pytestconfig.option.hardware else "cpu"
    tensors = to_torch(filled_batch(VARIANT), device)
    query, lse = tensors["query"], tensors["query"][..., 0].float()
    arguments = {
        "store": store_arguments(tensors),
        "paged": attention_arguments(tensors, VARIANT),
        "merge": {"lhs": query, "lhs_lse": lse, "rhs": -query, "rhs_lse": -lse},
        "rotate": {"input": query.transpose(0, 1)},
    }[name.partition("_")[0]]
    op = getattr(ops, name).default
    results = torch.library.opcheck(op, tuple(kvq.torch.ops.bind(op, (), arguments).values()))
    assert set(results.values()) == {"SUCCESS"}


@pytest.fixture
def run_and_get_code(tmp_path, monkeypatch):
    from torch._inductor.utils import run_and_get_code

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # These graphs need no C++, so Inductor need not compile its probes of the processor.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield run_and_get_code


def test_inductor_updates_the_cache_in_place_at_any_length(pytestconfig, run_and_get_code):
    device = "cuda" if pytestconfig.option.hardware else "cpu"
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    _, (code,) = run_and_get_code(check_step, compiled, random_batch(CONFIG, [100, 3, 17]), device)
    assert "torch.ops.kvq.store_.default(" in code
    assert "empty_strided" not in code.partition("def call(")[2]
    with torch.compiler.set_stance("fail_on_recompile"):
        check_step(compiled, random_batch(CONFIG, [70, 9, 1, 33, 5]), device)


def test_inductor_copies_no_pool_whose_views_are_caches(pytestconfig, run_and_get_code):
    def layers(pool, query, **tensors):
        for cache in (pool[0], pool[1], pool[0]):
            query = step(cache, query=query, **tensors)
        return query

    device = "cuda" if pytestconfig.option.hardware else "cpu"
    tensors = to_torch(random_batch(CONFIG, LENGTHS), device)
    pool = tensors.pop("cache").repeat(2, 1, 1, 1, 1)
    eager_pool = pool.clone()
    output, (code,) = run_and_get_code(torch.compile(layers, fullgraph=True), pool, **tensors)
    assert "empty_strided" not in code.partition("def call(")[2]
    assert output.equal(layers(eager_pool, **tensors))
    assert pool.equal(eager_pool)


def test_a_compiled_function_may_spell_its_format():
    def store(cache, rows, cache_format):
        return ops.store(cache, rows, rows, torch.arange(len(rows)), str(cache_format))

    compiled = torch.compile(store, fullgraph=True, backend="aot_eager")
    cache, rows = torch.zeros(1, 16, 2, 128, dtype=torch.uint8), torch.randn(3, 2, 64)
    for scale in (0.5, 0.25):
        inputs = cache, rows, Format(Float("f8E4M3FN", scale), Float("f8E4M3FN"), "aos")
        assert compiled(*inputs).equal(store(*inputs))


def test_rotate_replays_under_reduce_overhead(pytestconfig):
    if not pytestconfig.option.hardware:
        pytest.skip("it needs a real GPU")
    # No other test has this seed, so the first call is the graph's warm-up.
    rotate = functools.partial(ops.rotate, rotation="#kvq.hadamard<seed = 97>")
    compiled = torch.compile(lambda rows: rotate(rows + 1), mode="reduce-overhead", fullgraph=True)
    for rows in torch.randn(4, 5, 2, 64):
        torch.testing.assert_close(compiled(rows.cuda()).cpu(), rotate(rows + 1))


class Step(torch.nn.Module):
    forward = staticmethod(step)


def test_an_exported_program_survives_saving_and_takes_other_shapes(device):
    tensors = to_torch(random_batch(CONFIG, LENGTHS), device)
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in tensors}
    shapes["block_table"][1] = torch.export.Dim.DYNAMIC
    file = io.BytesIO()
    torch.export.save(torch.export.export(Step(), (), tensors, dynamic_shapes=shapes), file)
    file.seek(0)
    check_step(torch.export.load(file).module(), random_batch(CONFIG, [70, 9]), device)


def test_a_captured_step_replays(pytestconfig):
    if not pytestconfig.option.hardware:
        pytest.skip("it needs a real GPU")
    batch = random_batch(CONFIG, LENGTHS)
    static = to_torch(batch, "cuda")
    step(**static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step(**static)

    def replay(**tensors):
        for name, tensor in tensors.items():
            static[name].copy_(tensor)
        graph.replay()
        tensors["cache"].copy_(static["cache"])
        return output

    check_step(replay, random_batch(CONFIG, LENGTHS[::-1], seed=1), "cuda")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("query", lambda t: t[0], ValueError, r"query to have rank 3, got \(8, 64\)"),
        ("seq_lens", lambda t: t.long(), ValueError, "seq_lens to hold torch.int32, got .*int64"),
        ("cache", lambda t: t.to("meta"), ValueError, "cache on cpu, like query, got meta"),
        ("format", lambda _: "turbo", ValueError, "expected format to be #kvq.format.* 'turbo'"),
        ("format", lambda text: f"{text}, head_dim = 8> //", kvq.CompileError, "one attribute"),
        ("format", lambda text: f"{text[:-1]} // >", kvq.CompileError, "one attribute"),
        ("out_dtype", lambda _: torch.int8, ValueError, "expected out_dtype .* got torch.int8"),
        ("scale", lambda _: math.nan, ValueError, "expected scale to be finite, got nan"),
        ("chunk_key", lambda _: torch.zeros(3, 2, 64), ValueError, "got only chunk_key"),
        ("window", lambda _: 0, CompileError, "expected .*window.* but got 0"),
        ("cache", lambda t: t[..., 1:], CompileError, "expected .*70.* but got .*69"),
        ("seq_lens", lambda t: t[1:], KvqError, "'seq_lens': expected batch = 3 .* got 2"),
    ],
)
def test_refusals(name, change, error, message):
    arguments = attention_arguments(to_torch(random_batch(CONFIG, LENGTHS)))
    with pytest.raises(error, match=message):
        ops.paged_attention(**arguments | {name: change(arguments.get(name))})


def test_a_rotation_cannot_add_ops():
    with pytest.raises(kvq.CompileError, match="expected rotation to be one attribute"):
        ops.rotate(torch.zeros(1, 1, 64), "#kvq.hadamard) inverse //")


def test_a_cache_refuses_another_format_of_its_size(device):
    arguments = store_arguments(to_torch(random_batch(CONFIG, LENGTHS), device))
    kvq.label_cache(arguments["cache"], CONFIG.format)
    other = {"format": str(replace(CONFIG, layout="aos").format)}
    for cache in (arguments["cache"], ops.store(**arguments)):
        for op in (ops.store, ops.store_):
            with pytest.raises(KvqError, match=r"layout = aos.*layout = soa"):
                op(**arguments | other | {"cache": cache})


@pytest.mark.parametrize(("slot", "message"), [(8 * 16, "got 128"), (None, r"slot_mapping.*\[1\]")])
def test_a_bad_slot_in_host_memory_is_refused_and_nothing_is_stored(slot, message):
    arguments = store_arguments(to_torch(random_batch(CONFIG, LENGTHS)))
    slots = arguments["slot_mapping"]
    slots[1] = slot or slots[0]
    with pytest.raises(KvqError, match=message):
        ops.store_(**arguments)
    assert not arguments["cache"].any()


def test_a_gpu_reports_a_slot_that_it_dropped(gpu, monkeypatch):
    monkeypatch.setenv("KVQ_CHECKED", "0")
    arguments = store_arguments(to_torch(random_batch(CONFIG, LENGTHS), gpu))
    arguments["slot_mapping"][1] = 8 * 16

    def store_and_wait():
        ops.store_(**arguments)
        arguments["cache"].cpu()
        kvq.torch.check_faults()

    with pytest.raises(KvqError, match="slot"):
        store_and_wait()
    kvq.torch.check_faults()


def test_a_block_outside_the_cache_is_named(device, monkeypatch):
    if device == "cuda":
        monkeypatch.setenv("KVQ_CHECKED", "1")
    check_step(step, random_batch(CONFIG, LENGTHS), device)
    tensors = to_torch(random_batch(CONFIG, LENGTHS), device)
    tensors["block_table"][2, 1] = 8
    with pytest.raises(KvqError, match=r"'block_table': at \[2, 1\], .* from 0 to 7 .* got 8"):
        step(**tensors)


def test_merge_refuses_parts_that_would_broadcast(device):
    rows, lse = torch.zeros(2, 4, 64, device=device), torch.zeros(2, 4, device=device)
    with pytest.raises(ValueError, match=r"expected rhs_lse of shape \(2, 4\), got \(1, 4\)"):
        ops.merge_attention(rows, lse, rows, lse[:1])
