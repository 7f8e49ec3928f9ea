"""What vLLM calls in each of its processes. It changes nothing where kvq cannot serve."""

import functools
import logging
from pkgutil import resolve_name
from typing import Any

BACKENDS = {
    "TURBOQUANT": "kvq.vllm.backend.KvqTurboQuantBackend",
    "ULTRAQUANT": "kvq.vllm.backend.KvqUltraQuantBackend",
    "TRITON_MLA": "kvq.vllm.latent.KvqLatentBackend",
}
# The cache types that kvq adds to vLLM's. The last takes its formats from the user.
CUSTOM = "kvq_custom"
OWN_CACHE_TYPES = ("kvq_4bit", "kvq_3bit", CUSTOM)
LATENT_CACHE_TYPE = "kvq_4bit_mla"
_CHIPS = {("cuda", 9, 0): "sm_90", ("rocm", 9, 4): "gfx942", ("rocm", 9, 5): "gfx950"}

# vLLM shows only the loggers under its own.
logger = logging.getLogger("vllm.kvq")


def chip_with(capability: Any) -> str | None:
    """kvq's name for this platform's GPUs of that compute capability, if it has their kernels."""
    from vllm.platforms import current_platform

    if capability is None or not current_platform.is_cuda_alike():
        return None
    vendor = "rocm" if current_platform.is_rocm() else "cuda"
    return _CHIPS.get((vendor, capability.major, capability.minor))


def _unknown_gpus() -> str | None:
    from vllm.platforms import current_platform

    expected = f"expected only GPUs among {', '.join(_CHIPS.values())}"
    if not current_platform.is_cuda_alike():
        return f"{expected}, got the platform {type(current_platform).__name__}"
    # Unlike torch.cuda, the platform answers without a context, so vLLM can still fork.
    try:
        devices = range(current_platform.device_count())
        capabilities = [current_platform.get_device_capability(device) for device in devices]
    except Exception as error:  # Each vendor's library has its own, and any would stop vLLM.
        return f"{expected}, got {error!r} from asking"
    if not capabilities or not all(map(chip_with, capabilities)):
        return f"{expected}, got the compute capabilities {capabilities}"
    return None


def register() -> None:
    if obstacle := _unknown_gpus():
        logger.info("kvq leaves vLLM's attention backends as they are: %s", obstacle)
        return
    try:
        from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        members = [AttentionBackendEnum[name] for name in BACKENDS]
    except (ImportError, KeyError) as error:
        logger.warning("kvq leaves this vLLM as it is, which lacks %s", error)
        return
    for member in members:
        path = f"{__name__}.{member.name}"
        if member.is_overridden() and member.get_path() != path:
            logger.warning("kvq leaves the %s backend to %s", member.name, member.get_path())
            continue
        register_backend(member, path)
    for name in (*OWN_CACHE_TYPES, LATENT_CACHE_TYPE):
        if not is_known_kv_cache_dtype(name):
            register_kv_cache_dtype(name)(type(name, (_CacheType,), {"name": name}))
    _keep_flash_attention_version(EngineArgs)


class _CacheType:
    """What vLLM asks of a cache type that is not its own."""

    def torch_dtype(self) -> Any:
        return resolve_name("torch:uint8")

    def quant_mode(self) -> Any:
        return resolve_name("vllm.v1.kv_cache_interface:KVQuantMode.CUSTOM")


def __getattr__(name: str) -> Any:
    """The backend that `register` names. vLLM asks late, when its modules can be imported."""
    if name not in BACKENDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(BACKENDS[name]) if fits_this_vllm() else stock_backend(name)


def stock_backend(name: str) -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    return resolve_name(AttentionBackendEnum[name].value)


@functools.cache
def fits_this_vllm() -> bool:
    from kvq.vllm.interfaces import first_mismatch

    if mismatch := first_mismatch():
        logger.warning("kvq leaves this vLLM its own backends, as it has changed: %s", mismatch)
    else:
        logger.info("kvq serves the packed KV caches; omit it from VLLM_PLUGINS to undo that")
    return mismatch is None


def _keep_flash_attention_version(engine_args: Any) -> None:
    """Beside these caches vLLM forces version 2 on all layers, which slows an H100's prefill.

    Its reason was an assertion in the unquantized layers' backend, which is gone.
    """
    create = engine_args.create_engine_config
    if getattr(create, "keeps_flash_attention_version", False):
        return

    @functools.wraps(create)
    def create_engine_config(self: Any, *arguments: Any, **options: Any) -> Any:
        config = create(self, *arguments, **options)
        is_ours = config.cache_config.cache_dtype.partition("_")[0].upper() in BACKENDS
        if is_ours and fits_this_vllm():
            wanted = self.attention_config.flash_attn_version
            if config.attention_config.flash_attn_version != wanted:
                config.attention_config.flash_attn_version = wanted
                logger.info("kvq works with FlashAttention 3, and has undone vLLM's override")
        return config

    create_engine_config.keeps_flash_attention_version = True  # type: ignore[attr-defined]
    engine_args.create_engine_config = create_engine_config
