"""What the tests of the hosts share."""

import importlib.util

import kvq.iree
from kvq import reference
from kvq.paths import ROOT


def load_example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def store_in_reference(config, batch):
    tokens = (batch[name] for name in ("key", "value", "slot_mapping"))
    reference.store(config.format, *tokens, batch["cache"])
    return batch


def assert_stored(config, batch, after):
    """`batch` still has the cache from before the store."""
    tokens = (batch[name] for name in ("key", "value", "slot_mapping"))
    wrong = reference.store_mismatches(config.format, *tokens, before=batch["cache"], after=after)
    assert wrong == []


def expected_attention(config, batch):
    inputs = (batch[name] for name in ("query", "cache", "block_table", "seq_lens"))
    optional = {name: batch[name] for name in ("query_start_loc", "sinks") if name in batch}
    return reference.attention(
        config.format, *inputs, **optional, window=config.window, soft_cap=config.soft_cap
    )


def assert_close_rows(actual, expected):
    assert actual.shape == expected.shape
    errors = list(map(reference.relative_error, actual, expected))
    assert max(errors) <= reference.attention_bound(), errors


def load_in_iree(module, chip, function):
    import iree.runtime

    config = iree.runtime.Config(kvq.iree.driver(chip))
    loaded = iree.runtime.VmModule.copy_buffer(config.vm_instance, module)
    return iree.runtime.load_vm_module(loaded, config)[function]
