"""Answers a padded batch of questions from a quantized KV cache.

build/hosts/bin/python examples/generate.py [--preset NAME] [--device cuda] [QUESTION ...]
"""

import argparse
from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvq.formats import PRESETS
from kvq.transformers import PagedCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Name the largest planet of the solar system."]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Generate text from a quantized KV cache.")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--preset", choices=PRESETS, default="kvq_4bit")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--new-tokens", type=int, default=24)
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = options.questions
    if has_template := tokenizer.chat_template is not None:
        chats = [[{"role": "user", "content": question}] for question in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(
        prompts, padding=True, add_special_tokens=not has_template, return_tensors="pt"
    ).to(options.device)
    # The GPU kernels take 16-bit rows, and most CPUs multiply those slowly.
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(options.device)

    model.set_attn_implementation("kvq")
    cache = PagedCache(model.config, options.preset)
    output = model.generate(**inputs, cache=cache, max_new_tokens=options.new_tokens)

    answers = tokenizer.batch_decode(
        output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True
    )
    for question, answer in zip(options.questions, answers, strict=True):
        print(f"> {question}\n{answer}\n")
    print(f"The {options.preset} cache holds {cache.nbytes:,} bytes.")


if __name__ == "__main__":
    main()
