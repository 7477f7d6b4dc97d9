"""Which modules of a model replay their passes, and what `describe` says of them."""

from collections.abc import Iterator

from torch.nn import Module

from kernel_loader._patching.classes import patch_for_replay
from kernel_loader._patching.libraries import rules_of_class
from kernel_loader._replay.replay import Replay
from kernel_loader._replay.snapshot import REPLAY
from kernel_loader._replay.tape import NotReplayableError
from kernel_loader._replay.trust import TESTED_PACKAGES


def switch_replay(root: Module, setting: bool | None) -> None:
    """The root, and each model of a library within it. A part steps back for the whole."""
    for module in root.modules():
        vars(module).pop(REPLAY, None)
        if setting is not False and _reaches_replay(module, module is root, bool(setting)):
            vars(module)[REPLAY] = Replay(any_code=bool(setting))


def replay_rows(root: Module) -> Iterator[tuple[str, str]]:
    models = [module for module in root.modules() if REPLAY in vars(module)]
    if root._modules and root not in models:
        yield "a whole pass", "not replayed: that is turned off, or its code needs replay=True"
    for place, model in enumerate(models):
        replay = vars(model)[REPLAY]
        if place == 0 or replay.programs(model):
            yield f"a pass of {type(model).__name__}", _status(replay, model)


def _reaches_replay(module: Module, is_root: bool, any_code: bool) -> bool:
    if any(rules.reaches_replay(module) for rules in rules_of_class(type(module))):
        return True
    if not (is_root and module._modules):
        return False
    packages = {type(layer).__module__.partition(".")[0] for layer in module.modules()}
    return (any_code or packages <= TESTED_PACKAGES) and patch_for_replay(module)


def _status(replay: Replay, model: Module) -> str:
    try:
        replay.check(model)
    except NotReplayableError as error:
        return f"not replayed: {error}"
    if count := len(replay.programs(model)):
        return f"replayed, for {count} kind{'s' * (count > 1)} of call"
    if replay.obstacle:
        return f"not replayed: {replay.obstacle}"
    return "replayed once a call without gradients has repeated"
