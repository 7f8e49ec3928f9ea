"""What product-bits=8 costs a model's predictions, on an H100 or on the emulated gfx950."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kvq
from kvq.accuracy.measure import Predictions
from kvq.accuracy.scores import mean_and_error

_WINDOWS, _TOKENS, _BLOCK_SIZE = 16, 1024, 16


class Route(NamedTuple):
    """How a window reaches the kernels that have such products."""

    preset: str
    # The fewest that the option needs. Zeros change no logit.
    key_channels: int
    query_tokens: int


_ROUTES = {
    "sm_90": Route("turboquant_4bit_nc", 128, _TOKENS),
    "gfx950": Route("ultraquant_4bit", 0, 4),
}


class CachedAttention:
    """Stores a whole window, and reads all of it from the cache."""

    def __init__(self, config: Any, chip: str, product_bits: int) -> None:
        self._route = _ROUTES[chip]
        self._config = kvq.Config(
            self._route.preset,
            "soa",
            max(self._route.key_channels, config.head_dim),
            config.num_attention_heads,
            config.num_key_value_heads,
            _BLOCK_SIZE,
            max_query_len=self._route.query_tokens,
            scale=config.head_dim**-0.5,
            value_dim=config.head_dim,
        )
        folder = kvq.compile(self._config, chip, pipeline_options=f"product-bits={product_bits}")
        self._bundle = kvq.Bundle(folder, emulate=chip == "gfx950")

    def __call__(self, _: Any, *states: Any, **__: Any) -> tuple[torch.Tensor, None]:
        query, key, value = (
            each[0].transpose(0, 1).contiguous().numpy().astype(ml_dtypes.bfloat16)
            for each in states[:3]
        )
        padding = (0, 0), (0, 0), (0, self._config.head_dim - key.shape[2])
        blocks = _TOKENS // _BLOCK_SIZE
        # Each run of query tokens is a sequence, and all share the blocks.
        starts = np.arange(0, _TOKENS + 1, self._route.query_tokens, dtype=np.int32)
        tensors = {
            "query": np.pad(query, padding),
            "key": np.pad(key, padding),
            "value": value,
            "cache": np.zeros(self._config.cache_shape(blocks), np.uint8),
            "slot_mapping": np.arange(_TOKENS),
            "block_table": np.tile(np.arange(blocks, dtype=np.int32), (len(starts) - 1, 1)),
            "seq_lens": starts[1:],
            "query_start_loc": starts,
        }
        tensors |= self._bundle["store"].run(tensors)
        output = self._bundle["attention"].run(tensors)["output"]
        return torch.from_numpy(output.astype(np.float32))[None], None


@torch.inference_mode()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chip", choices=_ROUTES, default="sm_90")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, use_kernels=False
    )
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, _TOKENS + 1, len(tokens) // (_WINDOWS + 1))[:_WINDOWS]

    def predict() -> list[Predictions]:
        return [
            Predictions(model(each[None, :-1]).logits[0].log_softmax(-1), each[1:])
            for each in windows
        ]

    stock = predict()
    print("| Product bits | KL, nats | Top-1 agreement, % |\n|---|---|---|")
    for bits in (16, 8):
        attention = CachedAttention(model.config, options.chip, bits)
        AttentionInterface.register(name := f"kvq_{bits}", attention)
        model.set_attn_implementation(name)
        scores = list(map(Predictions.score, predict(), stock))
        kl = "{:.4f} ± {:.4f}".format(*mean_and_error([each.divergence for each in scores]))
        same = "{:.1f} ± {:.1f}".format(*mean_and_error([100 * each.agreement for each in scores]))
        print(f"| {bits} | {kl} | {same} |")


if __name__ == "__main__":
    main()
