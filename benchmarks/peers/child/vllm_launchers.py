"""Runs vLLM's launchers on NumPy arrays, with their kernels on the emulator."""

import numpy as np

from kvq.tensors import Array
from peers import vllm_calls, vllm_modules
from peers.child import device, flydsl_driver, numpy_torch, triton_driver
from peers.child.numpy_torch import Tensor, tensor

triton_driver.activate()
vllm_modules.install(device.chip, numpy_torch.float8_e4m3fn)

centroids = vllm_calls.centroids


def _tensors(inputs: dict[str, Array]) -> dict[str, Tensor]:
    return {name: tensor(array) for name, array in inputs.items()}


def store(preset: str, layout: str, inputs: dict[str, Array]) -> Array:
    vllm_calls.store(preset, layout, _tensors(inputs), tensor)()
    return inputs["cache"]


def decode(peer: str, preset: str, layout: str, inputs: dict[str, Array], splits: int) -> Array:
    if peer == "flydsl":
        launchers = vllm_calls.ops(f"flydsl_{preset.partition('_')[0]}_decode")
        launchers._run_compiled = flydsl_driver.run_compiled
    return np.asarray(vllm_calls.decode(peer, preset, layout, _tensors(inputs), splits, tensor)())


def bf16_prefill(inputs: dict[str, Array]) -> Array:
    given = _tensors(inputs)
    query = given["query"]
    keys, values = np.split(given["cache"].view(query.dtype), 2, axis=-1)
    output = numpy_torch.empty_like(query)
    vllm_calls.ops("triton_unified_attention").unified_attention(
        query,
        keys,
        values,
        output,
        cu_seqlens_q=given["query_start_loc"],
        max_seqlen_q=int(np.diff(given["query_start_loc"]).max()),
        seqused_k=given["seq_lens"],
        max_seqlen_k=int(given["seq_lens"].max()),
        softmax_scale=query.shape[-1] ** -0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=given["block_table"],
        softcap=0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
    )
    return np.asarray(output)
