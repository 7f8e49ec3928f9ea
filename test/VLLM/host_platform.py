"""A platform on which vLLM's GPU wheel runs without a GPU, and without its compiled CPU ops.

The model runs in PyTorch's own ops, and vLLM's kernels in Triton's interpreter.
"""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform, PlatformEnum


class HostPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def update_block_size_for_backend(cls, vllm_config):
        """The GPU platforms' rule, which the CPU's replaces."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """The CPU's own MLA kernels need other blocks, and no chunked prefill."""
        with mock.patch("vllm.config.ModelConfig.use_mla", False):
            super().check_and_update_config(vllm_config)

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 1

    @classmethod
    def get_device_communicator_cls(cls):
        """It uses torch.distributed alone."""
        return Platform.get_device_communicator_cls()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """The registry's choice for each layer's cache type, as on a GPU."""
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        if attn_selector_config.use_mla:
            return AttentionBackendEnum.TRITON_MLA.get_path()
        family = attn_selector_config.kv_cache_dtype.partition("_")[0].upper()
        names = {"AUTO": "TRITON_ATTN", "ULTRAQUANT": "ULTRAQUANT"}
        return AttentionBackendEnum[names.get(family, "TURBOQUANT")].get_path()


def name():
    return f"{__name__}.{HostPlatform.__name__}"
