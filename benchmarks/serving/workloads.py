"""What is timed on an engine. Prompts are random tokens, so only what is meant to be shared is."""

import itertools
import random
import statistics
import time
from collections.abc import Mapping
from typing import Any

import torch
import vllm

from serving.caches import Cache
from serving.engine import start

LONG_PROMPT, FOLLOW_UP, SHORT_FOLLOW_UP = 25_000, 2_048, 48
_REPEATS, _TIMED_STEPS = 5, 200
# AMD's agentic replay, scaled to one card.
_CONVERSATIONS, _COMMON_PREFIX, _ROUNDS, _ROUND_IN, _ROUND_OUT = 16, 2_048, 4, 2_560, 200
_REPLAY_CACHE_BYTES = 26 << 30


class _Client:
    def __init__(self, cache: Cache, options: Mapping[str, Any]) -> None:
        limits = {"max_model_len": 40_960, "max_num_batched_tokens": 8_192, "max_num_seqs": 32}
        self.engine = start(cache, {**limits, **options})
        self._random, self._ids = random.Random(0), map(str, itertools.count())

    def tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self.engine.model_config.get_vocab_size()), k=count)

    def submit(self, prompt: list[int], new_tokens: int) -> str:
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        self.engine.add_request(request := next(self._ids), {"prompt_token_ids": prompt}, sampling)
        return request

    def finish(self) -> None:
        while self.engine.has_unfinished_requests():
            self.engine.step()

    def first_token_ms(self, prompt: list[int]) -> float:
        began = time.perf_counter()
        self.submit(prompt, 1)
        self.finish()
        return 1e3 * (time.perf_counter() - began)

    def decode_step_ms(self, requests: int, length: int) -> float:
        # The first requests decode while the last are prefilled.
        most_tokens = 2 * _TIMED_STEPS + requests * length // 1_024
        waiting = {self.submit(self.tokens(length), most_tokens) for _ in range(requests)}
        submitted = list(waiting)
        while waiting:
            waiting -= {output.request_id for output in self.engine.step()}
        times = []
        for _ in range(_TIMED_STEPS):
            self.engine.step()
            times.append(time.perf_counter())
        self.engine.abort_request(submitted)
        self.finish()
        # A step returns before the GPU has finished the next, so ten are timed together.
        return 100 * statistics.median(b - a for a, b in itertools.pairwise(times[::10]))


def latency(cache: Cache, options: Mapping[str, Any]) -> dict[str, Any]:
    client = _Client(cache, options)
    fresh, cached, short = [], [], []
    for _ in range(1 + _REPEATS):
        fresh.append(client.first_token_ms(prompt := client.tokens(LONG_PROMPT)))
        cached.append(client.first_token_ms(prompt + client.tokens(FOLLOW_UP)))
        short.append(client.first_token_ms(prompt + client.tokens(SHORT_FOLLOW_UP)))
    return {
        "machine": _machine(),
        "tokens": client.engine.vllm_config.cache_config.kv_cache_size_tokens,
        "first_token": statistics.median(fresh[1:]),
        "cached_first_token": statistics.median(cached[1:]),
        "short_first_token": statistics.median(short[1:]),
        "small_decode": client.decode_step_ms(1, 1_024),
        "large_decode": client.decode_step_ms(24, 12_288),
    }


def replay(cache: Cache, options: Mapping[str, Any]) -> dict[str, Any]:
    """Each conversation sends its next round as soon as it has its answer."""
    client = _Client(cache, {"kv_cache_memory_bytes": _REPLAY_CACHE_BYTES, **options})
    # Some backends compile at their first long prompt.
    client.submit(client.tokens(LONG_PROMPT), 8)
    client.finish()
    client.engine.reset_prefix_cache()

    rounds, sent_at, waits, hits, queried = {}, {}, [], 0, 0

    def send(history: list[int], number: int) -> None:
        request = client.submit(history + client.tokens(_ROUND_IN), _ROUND_OUT)
        rounds[request], sent_at[request] = number, time.perf_counter()

    common = client.tokens(_COMMON_PREFIX)
    histories = [common + client.tokens(LONG_PROMPT) for _ in range(_CONVERSATIONS)]
    began = time.perf_counter()
    for history in histories:
        send(history, 1)
    while client.engine.has_unfinished_requests():
        for output in client.engine.step():
            number = rounds[output.request_id]
            if (sent := sent_at.pop(output.request_id, None)) and number > 1:
                waits.append(time.perf_counter() - sent)
            if output.finished:
                hits += output.num_cached_tokens
                queried += len(output.prompt_token_ids)
                if number < _ROUNDS:
                    send([*output.prompt_token_ids, *output.outputs[0].token_ids], number + 1)
    return {
        "machine": _machine(),
        "hits": 100 * hits / queried,
        "replay_first_token": statistics.median(waits),
        "replay": time.perf_counter() - began,
    }


def _machine() -> str:
    return f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, PyTorch {torch.__version__}"
