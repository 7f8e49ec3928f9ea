"""Which layers a pass will reach. Transformers tells a cache neither that, nor when a pass ends."""

import traceback

import torch
from transformers import PreTrainedModel


def layers_of_caller() -> set[int]:
    """The indices of the running model's layers that are like the one now storing its keys.

    It is empty for a model that is not Transformers' own, which might leave some of them out.
    """
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    modules = (each for each in selves if isinstance(each, torch.nn.Module))
    attention = next(modules, None)
    model = next((each for each in modules if isinstance(each, PreTrainedModel)), None)
    if model is None or not type(model).__module__.startswith("transformers.models."):
        return set()
    alike = (each for each in model.modules() if type(each) is type(attention))
    indices = {getattr(each, "layer_idx", None) for each in alike}
    return set(range(getattr(model.config, "num_hidden_layers", 0))) & indices
