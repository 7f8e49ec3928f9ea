"""Times the cases, and then checks what they computed."""

import functools
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

from h100 import baselines, checks, workloads
from h100.bundles import Bundles
from h100.cases import CHIP, FORMATS, VLLM_FORMAT, Attention, Case, Peer, Read, Store
from h100.checks import Check
from h100.timing import Call, microseconds
from kvq import Bundle, reference
from kvq.tensors import Array
from peers import vllm_calls, vllm_modules

_STORES_PER_GRAPH = 64
_STORE_CACHE_BLOCKS = 512
# The reference takes about 2 GiB for the longest sequence.
_CHECKS_AT_ONCE = 8


def machine() -> str:
    return (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, Triton {triton.__version__}"
    )


def _upload(array: Array) -> torch.Tensor:
    return torch.from_numpy(array).cuda()


@functools.cache
def _vllm_format() -> tuple[str, str]:
    """Also makes vLLM's kernels importable, which only their cases need."""
    vllm_modules.install(CHIP, torch.float8_e4m3fn)
    return FORMATS[VLLM_FORMAT]


def _time_attention(case: Attention, bundle: Bundle) -> tuple[float, Check]:
    steps = workloads.attention_step(bundle, case.config, case.workload)
    calls: list[Call]
    if case.by_vllm and case.workload.latent:
        calls, bound = baselines.flash_mla(case.workload, steps), checks.PEER_BOUND
        calls[0]()
    elif case.by_vllm:
        splits = vllm_calls.MAX_SPLITS
        calls = [vllm_calls.decode("triton", *_vllm_format(), s, splits, _upload) for s in steps]
        steps[0]["output"], bound = calls[0](), checks.PEER_BOUND
    else:
        calls = workloads.launchers(bundle["attention"], steps)
        calls[0]()
        is_exact = case.product_bits == 16
        bound = reference.attention_bound() if is_exact else reference.byte_product_bound(spread=1)
    judge = checks.latent_attention if case.workload.latent else checks.paged_attention
    check = judge(case.config, case.workload, steps[0], bound)
    return microseconds(calls), check


def _time_store(case: Store, bundle: Bundle) -> tuple[float, Check]:
    cache = workloads.empty_cache(case.config, _STORE_CACHE_BLOCKS)
    slots = torch.randperm(_STORE_CACHE_BLOCKS * case.config.block_size)[: case.tokens].cuda()
    tokens = workloads.tokens_to_store(case.config, cache, slots)
    [call] = workloads.launchers(bundle["store"], [tokens])
    if case.by_vllm:
        call = vllm_calls.store(*_vllm_format(), tokens, _upload)
    call()
    check = checks.store(case.config, tokens)
    return microseconds([call], _STORES_PER_GRAPH), check


def _time(case: Case, bundles: Bundles) -> tuple[float, Check | None]:
    # A case gets the same data whichever others run.
    torch.manual_seed(0)
    match case:
        case Attention():
            return _time_attention(case, Bundle(bundles.folder(case)))
        case Store():
            return _time_store(case, Bundle(bundles.folder(case)))
        case Peer():
            return baselines.time_peer(case)
        case Read():
            return baselines.time_read(case.data_bytes), None


def measure(cases: Mapping[str, Case], bundles: Bundles) -> dict[str, float]:
    """Microseconds by name. It exits if any result was wrong."""
    baselines.prepare_xqa(case for case in cases.values() if isinstance(case, Peer))
    times, pending = {}, {}
    for name, case in cases.items():
        times[name], check = _time(case, bundles)
        print(f"kvq: {name}: {times[name]:.1f} µs, not yet checked", file=sys.stderr)
        if check:
            pending[name] = check
    with ThreadPoolExecutor(_CHECKS_AT_ONCE) as pool:
        verdicts = {name: pool.submit(check) for name, check in pending.items()}
    if faults := [f"kvq: {name}: {fault}" for name, v in verdicts.items() for fault in v.result()]:
        sys.exit("\n".join(faults))
    return times
