"""Which models `generate` serves with the op `sample`."""

from torch.nn import Module

from kernel_loader.integrations.transformers.probing import steps_aside

SAMPLES = "_kernel_loader_samples"  # an attribute of each such model; pickles hold it


def switch_sampling(model: Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "generate") and "generation_config" in vars(module):
            install_sampling()
            vars(module)[SAMPLES] = True


def restore_sampling(model: Module) -> None:
    for module in model.modules():
        vars(module).pop(SAMPLES, None)


def install_sampling() -> None:
    """Also for a process that unpickles a patched model."""
    with steps_aside("generate chooses its tokens with transformers' own code"):
        from kernel_loader.integrations.transformers.generate.sampling import install

        install()
    with steps_aside("generate keeps transformers' own cache, so its steps are not replayed"):
        from kernel_loader.integrations.transformers.generate import caching

        caching.install()
