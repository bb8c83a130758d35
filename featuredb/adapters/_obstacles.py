"""What rules out inferring a module exactly, though its results on a small graph may not show it."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import batchnorm, dropout
from torch.nn.modules import module as registry

from ._steps import inexact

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


def _is_replaced(module: Module, name: str, value: Any) -> bool:
    """PyG itself sets methods on an instance: its class's, or ones that it generates in a module named after that."""
    kind = type(module)
    if not inspect.isfunction(inspect.getattr_static(kind, name, None)):
        return False
    if not inspect.ismethod(value) or value.__self__ is not module:
        return True
    is_generated = value.__module__.startswith(f"{kind.__module__}_{kind.__name__}_")
    return not is_generated and value.__func__ not in (getattr(kind, name), getattr(kind, f"_orig_{name}", None))


def _obstacle(module: Module) -> str | None:
    flow = getattr(module, "flow", None)
    if isinstance(flow, str) and flow == "target_to_source":
        return f"has flow={flow!r}, but a node gets the edges into it; store them reversed, and use the default"
    for kind, hook in hooks_of(module):
        if not str(getattr(hook, "__module__", "")).startswith(_WEIGHT_MAKERS):
            return f"has a hook ({kind}), which would not see the whole graph; remove it, or list its work as a layer"
    for name, value in vars(module).items():
        if _is_replaced(module, name, value):
            return f"has its {name} replaced on the instance; restore it, and list the new work as a layer"
    if getattr(module, "explain", None) is True:
        return "has explain=True, which masks the edges of one particular graph"
    is_quantile = any(kind.__name__ == "QuantileAggregation" for kind in type(module).__mro__)
    if is_quantile and module.get_buffer("q").element_size() < torch.float32.itemsize:
        return "counts edges in 16 bits, so its result depends on their places in the graph; use float32"
    return None


def check_modules(root: Module, label: str) -> None:
    for module in root.modules():
        obstacle = _obstacle(module)
        if obstacle:
            raise inexact(label, f"a {type(module).__name__} {obstacle}")


def _check_as_called(module: Module, label: str) -> None:
    """A copy would have none of these."""
    name = type(module).__name__
    if getattr(module, "cached", False) is True:  # it would keep the trial's graph
        raise inexact(label, f"a {name} caches its graph; list that itself")
    drops = isinstance(module, dropout._DropoutNd) and module.p > 0
    if module.training and (drops or isinstance(module, batchnorm._BatchNorm)):
        raise inexact(label, f"a {name} in training mode depends on chance or on the other nodes; call eval() on it")


@contextlib.contextmanager
def checking_calls(label: str) -> Iterator[None]:
    """Checks each module that this thread calls meanwhile, which finds those that a lambda holds."""
    thread = threading.get_ident()

    def check(module: Module, _: Any) -> None:
        if threading.get_ident() == thread:
            check_modules(module, label)
            _check_as_called(module, label)

    hooks = [*registry._global_forward_hooks.values(), *registry._global_forward_pre_hooks.values()]
    if any(getattr(hook, "__module__", "") != __name__ for hook in hooks):
        raise inexact(label, "a hook is registered for all modules, and would not see the whole graph; remove it")
    with registry.register_module_forward_pre_hook(check):
        yield
