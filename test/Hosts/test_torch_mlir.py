"""From torch.export through torch-mlir, and on to a bundle or to IREE."""

import functools
from dataclasses import replace

import iree.runtime
import pytest
import torch

import kvq.iree
from batch_checks import assert_within
from Hosts.host_testing import load_example, load_in_iree
from kvq import Bundle, CompileError
from kvq.formats import Hadamard
from kvq.torch_mlir import import_program

ops = torch.ops.kvq
example = load_example("torch_mlir_decode")
FORMAT = str(replace(example.FORMAT, value_rotation=Hadamard()))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def export(function, inputs, **options):
    return torch.export.export(Function(function), (), inputs, **options)


def test_the_example_notices_a_mismatch(monkeypatch):
    def without_rope(program):
        return import_program(program).replace("math.sin", "math.cos")

    monkeypatch.setattr(kvq.torch_mlir, "import_program", without_rope)
    assert example.main() == 1


@functools.cache
def decoder():
    torch.manual_seed(0)
    model = example.Decoder().requires_grad_(False)
    steps = list(example.decode_steps())[:3]
    inputs = steps[0] | example.empty_caches()
    return model, steps, import_program(torch.export.export(model, (), inputs))


def test_the_decoder_runs_in_iree():
    model, steps, program = decoder()
    main = load_in_iree(kvq.iree.compile(program, "cpu"), "cpu", "main")
    eager_caches = example.empty_caches()
    caches = [cache.numpy().copy() for cache in eager_caches.values()]
    for step in steps:
        *caches, output = main(*(tensor.numpy() for tensor in step.values()), *caches)
        assert_within(output.to_host(), model(**step, **eager_caches).numpy())


def test_iree_copies_no_cache_of_the_decoder_on_a_gpu():
    stream = kvq.iree.compile(decoder()[2], "gfx942", ["--compile-to=stream"]).decode()
    assert stream.count("stream.cmd.dispatch @kvq_kernels::@kvq_store") == 2
    assert stream.count("stream.cmd.dispatch @kvq_kernels::@kvq_paged_attention") == 4
    cache_bytes = example.empty_caches()["cache0"].numel()
    assert f"%c{cache_bytes} " in stream
    for line in stream.splitlines():
        assert "stream.cmd.copy" not in line or f"%c{cache_bytes}" not in line


def variant_inputs(query_lengths):
    torch.manual_seed(0)
    rows, batch = sum(query_lengths), len(query_lengths)
    return {
        "cache": torch.zeros(2 * batch + 1, 16, 2, 70, dtype=torch.uint8),
        "rows": torch.randn(rows, 2, 64).half(),
        "slots": torch.cat([32 * s + torch.arange(n) for s, n in enumerate(query_lengths)]),
        "table": torch.arange(2 * batch, dtype=torch.int32).view(batch, 2),
        "lens": torch.tensor(query_lengths, dtype=torch.int32),
        "starts": torch.tensor([0, *query_lengths]).cumsum(0).int(),
        "sinks": torch.randn(2),
    }


def every_op(cache, rows, slots, table, lens, starts, sinks):
    cache = ops.store(cache, rows, rows, slots, FORMAT)
    common = (rows, cache, table, lens, FORMAT, starts)
    options = {"max_query_len": 4, "out_dtype": torch.float32}
    first = ops.paged_attention_with_lse(*common, sinks, scale=1e-05, **options)
    chunk = {"chunk_key": rows, "chunk_value": -rows}
    second = ops.paged_attention_with_lse(*common, **chunk, window=2, soft_cap=3.0, **options)
    output, lse = ops.merge_attention(*first, *second)
    return cache, ops.rotate(output, inverse=True), lse


@functools.cache
def every_op_program():
    inputs = variant_inputs([3, 1, 4])
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs} | {"sinks": None}
    return import_program(export(every_op, inputs, dynamic_shapes=shapes), "attend")


def test_every_op_and_option_with_dynamic_shapes():
    inputs = variant_inputs([2, 4])
    expected = every_op(**inputs)
    results = {"output": torch.empty_like(expected[1]), "output_2": torch.empty_like(expected[2])}
    Bundle(kvq.compile(every_op_program(), "cpu"))["attend"].launch(inputs | results)
    torch.testing.assert_close((inputs["cache"], *results.values()), expected)


def test_every_op_runs_in_iree_on_a_gpu():
    """IREE generates its own kernels for the merge and the rotation."""
    attend = load_in_iree(kvq.iree.compile(every_op_program(), "gfx942"), "gfx942", "attend")
    inputs = variant_inputs([2, 4])
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    _, output, _ = attend(*arrays.values())
    assert_within(output.to_host(), every_op(**inputs)[1].numpy())


def test_an_op_of_torch_mlirs_own_dialect_passes_through():
    def scan(rows):
        return ops.rotate(rows.cumsum(0))

    rows = torch.randn(3, 2, 64)
    program = import_program(export(scan, {"rows": rows}))
    assert "tm_tensor.scan" in program
    main = load_in_iree(kvq.iree.compile(program, "cpu"), "cpu", "main")
    assert_within(main(rows.numpy()).to_host(), scan(rows).numpy())


def store_in_place(cache, rows, slots):
    ops.store_(cache, rows, rows, slots, FORMAT)
    return -rows


def store_inputs(*names):
    return {name: variant_inputs([3])[name] for name in names}


def test_importing_leaves_the_program_as_it_was():
    program = export(store_in_place, store_inputs("cache", "rows", "slots"))
    before = str(program)
    assert "kvq.store" in import_program(program)
    assert str(program) == before


def test_iree_keeps_value_semantics_and_takes_slices_of_one_tensor():
    def stacked(caches, rows, slots, table, lens):
        first, second = caches[0], caches[1]
        updated = ops.store(first, rows, rows, slots, FORMAT)
        ops.store_(second, -rows, rows, slots, FORMAT)
        ops.store_(second, rows, -rows, slots + 1, FORMAT)
        attend = (ops.paged_attention(rows[:1], c, table, lens, FORMAT) for c in (updated, first))
        return torch.cat([*attend, ops.paged_attention(rows[:1], second, table, lens, FORMAT)])

    inputs = store_inputs("cache", "rows", "slots", "table", "lens")
    inputs = {"caches": torch.stack([inputs.pop("cache")] * 2)} | inputs
    program = import_program(export(stacked, inputs))
    main = load_in_iree(kvq.iree.compile(program, "gfx942"), "gfx942", "main")
    arrays = [tensor.numpy() for tensor in inputs.values()]
    caches = iree.runtime.asdevicearray(iree.runtime.Config("hip").device, arrays[0])
    _, output = main(caches, *arrays[1:])
    with kvq.torch.emulate("gfx942"):
        assert_within(output.to_host(), stacked(**inputs).numpy())
    assert caches.to_host().tobytes() == inputs["caches"].numpy().tobytes()
    with pytest.raises(CompileError, match="updates an argument only if that is one whole cache"):
        kvq.compile(program, "cpu")


def test_iree_copies_no_layer_of_a_stack():
    def layers(caches, rows, slots, table, lens):
        outputs = []
        for layer, gain in enumerate((1, -2)):
            ops.store_(caches[layer], rows, gain * rows, slots, FORMAT)
            # A mere slice of the rows would be a copy too.
            query = rows.amax(0, keepdim=True)
            outputs.append(ops.paged_attention(query, caches[layer], table, lens, FORMAT))
        return outputs[0] - outputs[1]

    inputs = store_inputs("cache", "rows", "slots", "table", "lens")
    inputs = {"caches": torch.stack([inputs.pop("cache")] * 2)} | inputs
    program = import_program(export(layers, inputs))
    assert b"stream.cmd.copy" not in kvq.iree.compile(program, "gfx942", ["--compile-to=stream"])
    main = load_in_iree(kvq.iree.compile(program, "gfx942"), "gfx942", "main")
    arrays = [tensor.numpy() for tensor in inputs.values()]
    caches = iree.runtime.asdevicearray(iree.runtime.Config("hip").device, arrays[0])
    _, output = main(caches, *arrays[1:])
    with kvq.torch.emulate("gfx942"):
        assert_within(output.to_host(), layers(**inputs).numpy())
    assert caches.to_host().tobytes() == inputs["caches"].numpy().tobytes()


def test_a_cache_in_a_buffer_becomes_an_argument():
    module = Function(lambda rows, slots: store_in_place(module.cache, rows, slots))
    module.register_buffer("cache", store_inputs("cache")["cache"])
    inputs = store_inputs("rows", "slots")
    program = import_program(torch.export.export(module, (), inputs))
    cache = module.cache.clone()
    Bundle(kvq.compile(program, "cpu"))["main"].run(inputs | {"cache": cache})
    module(**inputs)
    assert cache.any()
    assert torch.equal(cache, module.cache)


def test_a_functionalized_program_is_refused():
    program = export(store_in_place, store_inputs("cache", "rows", "slots"))
    with pytest.raises(ValueError, match=r"run_decompositions has wrapped kvq\.store_"):
        import_program(program.run_decompositions())


def test_a_dynamic_head_size_is_refused():
    inputs = store_inputs("cache", "rows", "slots")
    shapes = dict.fromkeys(inputs) | {"rows": {2: torch.export.Dim.DYNAMIC}}
    with pytest.raises(CompileError, match=r"expected a static .* 'tensor<3x2x\?xf16>"):
        import_program(export(store_in_place, inputs, dynamic_shapes=shapes))


def test_an_input_that_is_no_tensor_is_refused():
    program = export(lambda rows, gain: rows * gain, {"rows": torch.ones(2), "gain": 3})
    with pytest.raises(ValueError, match=r"expected every input to be a tensor, got .*gain"):
        import_program(program)


def test_the_dialects_errors_point_into_the_model():
    class Model(torch.nn.Module):
        def forward(self, cache, rows, slots):
            return ops.store(cache, rows, rows, slots, FORMAT)

    inputs = store_inputs("cache", "rows", "slots") | {"rows": torch.zeros(3, 2, 128)}
    with pytest.raises(CompileError, match=r"test_torch_mlir\.py:\d+.*expected .*134.* got .*70"):
        import_program(torch.export.export(Model(), (), inputs))
