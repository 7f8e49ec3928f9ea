"""Times GPU work by replaying a captured graph."""

import statistics
from collections.abc import Callable, Sequence

import torch

REPLAYS = 9
# A graph holds at least this many calls, so that the cost of starting it is spread thin.
LEAST_CALLS = 8
L2_BYTES = 50 << 20

Call = Callable[[], object]


def copies_needed(data_bytes: int) -> int:
    """How many copies to rotate among, so that none is still in L2 when its turn comes again."""
    return -(-4 * L2_BYTES // data_bytes)


def microseconds(calls: Sequence[Call], least_calls: int = LEAST_CALLS) -> float:
    """The median time of one call, in a graph that makes them in turn."""
    sequence = list(calls) * -(-least_calls // len(calls))
    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in sequence:
            call()
    samples = []
    for _ in range(1 + REPLAYS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / len(sequence))
    return float(statistics.median(samples[1:]))
