"""PyTorch tensors, streams and graph capture, on a real GPU."""

import numpy as np
import pytest

from e2e.harness import assert_stored, assert_within, expected_attention
from e2e.test_prefill import PREFILL_CONFIGS
from e2e.test_variants import RAGGED_CONFIGS
from kvq import KvqError, reference
from kvq.tensors import NUMPY_DTYPES
from kvq.workload import random_batch


@pytest.fixture
def torch(target):
    if not target.on_gpu:
        pytest.skip("it needs a real GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch sees no GPU")
    return torch


def upload(torch, array):
    if array.dtype == NUMPY_DTYPES["bf16"]:
        return upload(torch, array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array).cuda()


def check_replays(target, config, torch, steps):
    """Captures a store and attention at length 1, and replays steps of (lengths, queries)."""
    batch = random_batch(config, steps[0][0], 0, steps[0][1])
    before = batch["cache"].copy()
    tensors = {name: upload(torch, array) for name, array in batch.items()}
    tensors["output"] = torch.full_like(tensors["query"][..., : config.value_dim], torch.nan)
    bundle = target.load(config)
    scratch = torch.empty(bundle["attention"].scratch_bytes(tensors), dtype=torch.uint8).cuda()

    tensors["seq_lens"].fill_(1)
    if config.takes_query_starts:
        tensors["query_start_loc"].copy_(torch.arange(len(batch["query_start_loc"])))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bundle["store"].launch(tensors, stream=torch.cuda.current_stream())
        bundle["attention"].launch(tensors, scratch, torch.cuda.current_stream())
    assert not tensors["cache"].any(), "a launch escaped the capturing stream"

    for lengths, queries in steps:
        changes = {"seq_lens": lengths, "query_start_loc": np.cumsum([0, *queries])}
        for name in changes.keys() & batch.keys():
            batch[name][...] = changes[name]
            tensors[name].copy_(upload(torch, batch[name]))
        graph.replay()
        batch["cache"] = tensors["cache"].cpu().numpy()
        assert_stored(config, batch, before, batch["cache"])
        owned = slice(sum(queries))
        output, expected = (
            tensors["output"].float().cpu().numpy(),
            expected_attention(config, batch),
        )
        assert_within(output[owned], expected[owned], reference.attention_bound())


def test_a_captured_step_replays_at_other_lengths(target, config, torch):
    steps = [([700, 40, 129], [1, 1, 1]), ([33, 1, 128], [1, 1, 1])]
    check_replays(target, config, torch, steps)


@pytest.mark.configs(RAGGED_CONFIGS)
def test_a_captured_step_replays_with_several_query_tokens(target, config, torch):
    steps = [([700, 40, 129], [4, 4, 4]), ([33, 1, 128], [3, 1, 0])]
    check_replays(target, config, torch, steps)


@pytest.mark.configs(PREFILL_CONFIGS[:4])
def test_a_captured_step_replays_as_a_prefill(target, config, torch):
    steps = [([700, 40, 129], [100, 40, 1]), ([33, 1, 128], [2, 1, 128])]
    check_replays(target, config, torch, steps)


def test_checked_launch_waits_for_its_stream_and_refuses_a_capture(target, config, torch):
    batch = random_batch(config, [40, 3])
    tensors = {name: upload(torch, array) for name, array in batch.items()}
    store = target.load(config)["store"]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        store.launch(tensors, stream=stream, checked=True)
        tensors["slot_mapping"][7:8].fill_(999)
        with pytest.raises(KvqError, match=r"'slot_mapping': at \[7\], .* got 999"):
            store.launch(tensors, stream=stream, checked=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(KvqError, match="while a graph captures the stream"):
            store.launch(tensors, stream=torch.cuda.current_stream(), checked=True)
        store.launch(tensors, stream=torch.cuda.current_stream())
    graph.replay()
    assert_stored(config, batch, batch["cache"], tensors["cache"].cpu().numpy())
    # Other tests share the bundle, and must not inherit its report.
    with pytest.raises(KvqError, match="did not store token 7"):
        target.load(config).check_faults()
