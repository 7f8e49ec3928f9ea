"""Which models a PagedCache serves, as far as their config tells."""

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

ATTENTION_TYPES = ("full_attention", "sliding_attention")
HYBRID_TYPES = ("hybrid", "hybrid_sliding")
# These hold no keys or values. They have a state of Transformers' own or, as an MLP or a layer
# that reads another's keys does, nothing.
STOCK_TYPES = ("linear_attention", "conv", "dummy")


def check_model(config: PreTrainedConfig) -> None:
    name, text = config.model_type, config.get_text_config(decoder=True)
    if config.is_encoder_decoder:
        raise ValueError(f"expected a decoder-only model, got {name}")
    if layers := getattr(text, "cross_attention_layers", None):
        raise ValueError(f"expected only self-attention, got cross-attention in layers {layers}")
    # Transformers knows no class for a model with code of its own. Its first pass tells.
    if (model_class := MODEL_FOR_CAUSAL_LM_MAPPING.get(type(text), None)) is None:
        return
    if not model_class._supports_default_dynamic_cache():
        raise ValueError(
            f"expected a model that takes any cache, got {name}, which has its own kind"
        )
    if not model_class._can_set_attn_implementation():
        raise ValueError(f"expected a model whose attention Transformers can replace, got {name}")


def check_layers(types: list[str]) -> None:
    for index, kind in enumerate(types):
        if kind not in ATTENTION_TYPES + HYBRID_TYPES + STOCK_TYPES:
            raise ValueError(
                f"expected full or sliding-window attention in layer {index}, got {kind!r}"
            )
    if all(kind in STOCK_TYPES for kind in types):
        raise ValueError(f"expected a layer with keys and values, got only {sorted(set(types))}")


def keeps_own_states(config: PreTrainedConfig) -> bool:
    """RecurrentGemma's modules hold its states, so its cache alone cannot go back or branch."""
    return "recurrent" in getattr(config, "block_types", ())


def check_cache_holds_all(config: PreTrainedConfig, action: str) -> None:
    if keeps_own_states(config):
        raise ValueError(
            f"expected a model whose states are in its cache, to {action}, got "
            f"{config.model_type}, which keeps them in its modules"
        )
