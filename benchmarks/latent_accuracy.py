"""What a format costs a latent, on the low-rank projection of a Llama's keys and values."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import kvq.torch  # noqa: F401
from kvq.accuracy.measure import Predictions
from kvq.accuracy.scores import Score, mean_and_error
from kvq.formats import Format

PRESETS = (
    "fp8_ds_mla",
    "nvfp4_ds_mla",
    "turboquant_4bit_nc",
    "ultraquant_4bit_wide",
    "mxfp4_mla",
    "turboquant_3bit_nc",
)


class Projection:
    """Makes a layer's keys, before RoPE, and its values pass through one latent."""

    def __init__(self, attention: torch.nn.Module, inputs: torch.Tensor, rank: int) -> None:
        weights = [attention.k_proj.weight, attention.v_proj.weight]
        # Keys and values count alike, whatever their sizes.
        sizes = torch.cat([(inputs @ w.T).square().mean().sqrt().expand(len(w)) for w in weights])
        both = torch.cat(weights) / sizes[:, None]
        principal = torch.linalg.svd(inputs @ both.T, full_matrices=False).Vh[:rank]
        # A trained latent's channels are not sorted by variance.
        basis = torch.linalg.qr(torch.randn(rank, rank)).Q @ principal
        self._down = basis @ both
        self.format: Format | None = None
        ups = (basis * sizes).split([len(w) for w in weights], dim=1)
        for projection, up in zip((attention.k_proj, attention.v_proj), ups, strict=True):
            projection.register_forward_hook(lambda _, x, __, up=up: self._latent(x[0]) @ up)

    def _latent(self, inputs: torch.Tensor) -> torch.Tensor:
        latent = inputs @ self._down.T
        if self.format is None:
            return latent
        rows, text = latent.flatten(0, 1)[:, None], str(self.format)
        slots, rank = torch.arange(len(rows)), rows.shape[2]
        cache = torch.zeros(len(rows), 1, 1, self.format.slot_bytes(rank), dtype=torch.uint8)
        torch.ops.kvq.store_(cache, rows[..., :0], rows, slots, text)
        return torch.ops.kvq.load(cache, slots, text, rank)[1].view_as(latent)


def project(model: PreTrainedModel, tokens: torch.Tensor, rank: int) -> list[Projection]:
    torch.manual_seed(0)
    states = model(tokens, output_hidden_states=True).hidden_states
    return [
        Projection(layer.self_attn, layer.input_layernorm(inputs).flatten(0, 1), rank)
        for layer, inputs in zip(model.model.layers, states, strict=False)
    ]


@torch.inference_mode()  # type: ignore[untyped-decorator]
def measure(
    model: PreTrainedModel, windows: torch.Tensor, rank: int, presets: Sequence[str]
) -> Iterator[tuple[str, float, list[Score]]]:
    """Each cache's name, bits and scores. The even windows fit the projection."""

    def predict() -> list[Predictions]:
        return [
            Predictions(model(each[None, :-1]).logits[0].log_softmax(-1), each[1:])
            for each in windows[1::2]
        ]

    original = predict()
    projections = project(model, windows[::2], rank)
    exact = predict()
    yield "The model as it is", 32, list(map(Predictions.score, original, exact))
    yield "Unquantized latent", 32, list(map(Predictions.score, exact, exact))
    for name in presets:
        cache_format = Format.preset(name, "soa", rank, latent=True)
        for projection in projections:
            projection.format = cache_format
        bits = 8 * cache_format.slot_bytes(rank) / rank
        yield f"`{name}`", bits, list(map(Predictions.score, predict(), exact))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--rank", type=int, default=256)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, 513, len(tokens) // 16)[:16]
    print("| Cache | Bits a channel | Perplexity | KL, nats | Top-1 agreement, % |")
    print("|---|---|---|---|---|")
    for name, bits, scores in measure(model, windows, options.rank, PRESETS):
        perplexity = torch.tensor([each.loss for each in scores]).mean().exp()
        kl = "{:.4f} ± {:.4f}".format(*mean_and_error([each.divergence for each in scores]))
        same = "{:.1f} ± {:.1f}".format(*mean_and_error([100 * each.agreement for each in scores]))
        print(f"| {name} | {bits:.2f} | {perplexity:.2f} | {kl} | {same} |", flush=True)


if __name__ == "__main__":
    main()
