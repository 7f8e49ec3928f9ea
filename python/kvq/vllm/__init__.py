"""An attention backend for vLLM, which loads `plugin` by itself. docs/vllm.md describes it."""
