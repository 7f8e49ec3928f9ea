"""What product-bits=8 costs a model's predictions, on an H100."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import kvq
from kvq.accuracy.measure import Predictions
from kvq.accuracy.scores import mean_and_error

_WINDOWS, _TOKENS, _BLOCK_SIZE = 16, 1024, 16
# The option needs wider keys than small models have. Zeros change no logit.
_KEY_CHANNELS = 128


class CachedAttention:
    """Stores a whole window, and reads all of it from the cache."""

    def __init__(self, config: Any, product_bits: int) -> None:
        self._config = kvq.Config(
            "turboquant_4bit_nc",
            "soa",
            _KEY_CHANNELS,
            config.num_attention_heads,
            config.num_key_value_heads,
            _BLOCK_SIZE,
            max_query_len=_TOKENS,
            scale=config.head_dim**-0.5,
            value_dim=config.head_dim,
        )
        options = f"product-bits={product_bits}"
        self._bundle = kvq.Bundle(kvq.compile(self._config, "sm_90", pipeline_options=options))

    def __call__(self, _: Any, *states: Any, **__: Any) -> tuple[torch.Tensor, None]:
        query, key, value = (each[0].transpose(0, 1).bfloat16().contiguous() for each in states[:3])
        padding = 0, _KEY_CHANNELS - key.shape[2]
        blocks = _TOKENS // _BLOCK_SIZE
        tensors = {
            "query": torch.nn.functional.pad(query, padding),
            "key": torch.nn.functional.pad(key, padding),
            "value": value,
            "output": torch.empty_like(query),
            "cache": torch.zeros(self._config.cache_shape(blocks), dtype=torch.uint8).cuda(),
            "slot_mapping": torch.arange(_TOKENS).cuda(),
            "block_table": torch.arange(blocks).int()[None].cuda(),
            "seq_lens": torch.tensor([_TOKENS]).int().cuda(),
            "query_start_loc": torch.tensor([0, _TOKENS]).int().cuda(),
        }
        for entry in (self._bundle["store"], self._bundle["attention"]):
            scratch = torch.empty(entry.scratch_bytes(tensors), dtype=torch.uint8, device="cuda")
            entry.launch(tensors, scratch, torch.cuda.current_stream())
        return tensors["output"][None].float(), None


@torch.inference_mode()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, use_kernels=False
    ).cuda()
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, _TOKENS + 1, len(tokens) // (_WINDOWS + 1))[:_WINDOWS].cuda()

    def predict() -> list[Predictions]:
        return [
            Predictions(model(each[None, :-1]).logits[0].log_softmax(-1), each[1:])
            for each in windows
        ]

    stock = predict()
    print("| Product bits | KL, nats | Top-1 agreement, % |\n|---|---|---|")
    for bits in (16, 8):
        AttentionInterface.register(name := f"kvq_{bits}", CachedAttention(model.config, bits))
        model.set_attn_implementation(name)
        scores = list(map(Predictions.score, predict(), stock))
        kl = "{:.4f} ± {:.4f}".format(*mean_and_error([each.divergence for each in scores]))
        same = "{:.1f} ± {:.1f}".format(*mean_and_error([100 * each.agreement for each in scores]))
        print(f"| {bits} | {kl} | {same} |")


if __name__ == "__main__":
    main()
