"""What rules out inferring a module exactly, though its results on a small graph may not show it."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from torch.nn.modules import batchnorm, dropout
from torch.nn.modules import module as registry

from .. import InvalidInputError

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
"""How their names end, in torch and for each stage of PyG's message passing."""
_WEIGHT_MAKERS = ("torch.nn.utils.", "torch.nn.modules.lazy", "torch_geometric.nn.dense.linear")
"""The homes of hooks that only set their module's weights: spectral and weight norms, pruning, and lazy layers."""


def hooks_of(module: Module) -> Iterator[tuple[str, Any]]:
    """The kind of each hook that its forward pass runs, and the hook."""
    for name, hooks in vars(module).items():
        if name.endswith(_HOOK_TABLES) and isinstance(hooks, dict):
            kind = name.removesuffix("s").replace("_", " ").strip()
            yield from ((kind, hook) for hook in hooks.values())


def _is_own_method(module: Module, name: str, value: Any) -> bool:
    """PyG itself sets methods on an instance: its class's, or ones that it generates in a module named after that."""
    if not inspect.ismethod(value) or value.__self__ is not module:
        return False
    kind = type(module)
    is_generated = value.__module__.startswith(f"{kind.__module__}_{kind.__name__}_")
    return is_generated or value.__func__ in (getattr(kind, name), getattr(kind, f"_orig_{name}", None))


def _replaced_methods(module: Module) -> Iterator[str]:
    for name, value in vars(module).items():
        is_method = inspect.isfunction(inspect.getattr_static(type(module), name, None))
        if is_method and not _is_own_method(module, name, value):
            yield name


def _obstacles(module: Module) -> Iterator[str]:
    flow = getattr(module, "flow", None)
    if isinstance(flow, str) and flow == "target_to_source":
        yield (
            "has flow='target_to_source', but a pass gives each node the edges into it; "
            "store the graph reversed, and use the default flow"
        )
    for kind, hook in hooks_of(module):
        if not str(getattr(hook, "__module__", "")).startswith(_WEIGHT_MAKERS):
            yield f"has a hook ({kind}), which would not see the whole graph; remove it, or list its work as a layer"
    for name in _replaced_methods(module):
        yield f"has its {name} replaced on the instance; restore it, and list the new work as a layer"
    if getattr(module, "explain", None) is True:
        yield "has explain=True, which masks the edges of one particular graph"
    is_quantile = any(kind.__name__ == "QuantileAggregation" for kind in type(module).__mro__)
    if is_quantile and module.get_buffer("q").element_size() < 4:
        yield "counts edges in 16 bits, so its result depends on their places in the graph; use float32"


def _obstacles_if_not_copied(module: Module) -> Iterator[str]:
    """A copy has none of these."""
    if getattr(module, "cached", False) is True:  # it would keep the trial's graph
        yield "caches its graph; list that itself"
    drops = isinstance(module, dropout._DropoutNd) and module.p > 0
    if module.training and (drops or isinstance(module, batchnorm._BatchNorm)):
        yield "is in training mode, where its result depends on chance or on the other nodes; call eval() on it"


def _refuse(obstacles: Iterator[str], module: Module, label: str) -> None:
    for obstacle in obstacles:
        raise InvalidInputError(f"{label} cannot be inferred exactly: a {type(module).__name__} {obstacle}")


def check_modules(root: Module, label: str) -> None:
    for module in root.modules():
        _refuse(_obstacles(module), module, label)


@contextlib.contextmanager
def checking_calls(label: str) -> Iterator[None]:
    """Checks each module that this thread calls meanwhile, which finds those that a lambda holds."""
    thread = threading.get_ident()

    def check(module: Module, _: Any) -> None:
        if threading.get_ident() == thread:
            check_modules(module, label)
            _refuse(_obstacles_if_not_copied(module), module, label)

    hooks = [*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values()]
    if any(getattr(hook, "__module__", "") != __name__ for hook in hooks):
        raise InvalidInputError(
            f"{label} cannot be inferred exactly: a forward hook is registered for all modules, and would not see the "
            "whole graph; remove it"
        )
    with registry.register_module_forward_pre_hook(check):
        yield
