"""PyTorch tensors, streams and graph capture, on a real GPU."""

import numpy as np
import pytest

from harness import assert_stored, assert_within, expected_attention
from kvq import reference
from kvq.workload import random_batch


@pytest.fixture
def torch(target):
    if not target.on_gpu:
        pytest.skip("it needs a real GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch sees no GPU")
    return torch


def test_a_captured_step_replays_at_other_lengths(target, config, torch):
    def upload(array):
        if array.dtype == batch["query"].dtype:
            return upload(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array).cuda()

    batch = random_batch(config, [700, 40, 129])
    before = batch["cache"].copy()
    tensors = {name: upload(array) for name, array in batch.items()}
    tensors["output"] = torch.full_like(tensors["query"], torch.nan)
    bundle = target.load(config)
    scratch = torch.empty(bundle["attention"].scratch_bytes(tensors), dtype=torch.uint8).cuda()

    tensors["seq_lens"].fill_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bundle["store"].launch(tensors, stream=torch.cuda.current_stream())
        bundle["attention"].launch(tensors, scratch, torch.cuda.current_stream())
    assert not tensors["cache"].any(), "a launch escaped the capturing stream"

    for lengths in ([700, 40, 129], [33, 1, 128]):
        batch["seq_lens"][...] = lengths
        tensors["seq_lens"].copy_(upload(batch["seq_lens"]))
        graph.replay()
        batch["cache"] = tensors["cache"].cpu().numpy()
        assert_stored(config, batch, before, batch["cache"])
        output = tensors["output"].float().cpu().numpy()
        assert_within(output, expected_attention(config, batch), reference.attention_bound())
