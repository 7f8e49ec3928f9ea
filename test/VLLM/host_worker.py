"""vLLM's CPU worker, with the workspace that a GPU worker has."""

import contextlib

import torch
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.workspace import init_workspace_manager


class HostWorker(CPUWorker):
    def __init__(self, *arguments, **options):
        # CPUWorker's own binds memory with a compiled op.
        Worker.__init__(self, *arguments, **options)

    def init_device(self):
        init_workspace_manager(torch.device("cpu"))
        super().init_device()

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        # The profile would sample with top-k, whose kernel Triton's interpreter cannot run.
        self.model_runner._dummy_sampler_run = lambda hidden_states: None
        self.model_runner.profile_run()
        return self.cache_config.kv_cache_memory_bytes
