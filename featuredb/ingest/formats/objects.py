"""Arrays held by Python objects: NumPy, SciPy and torch values, PyG's `Data` and `HeteroData`, and .pt files."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ... import _arrays
from ...errors import InvalidInputError
from ..base.lazy import LazyArray, in_memory, paired
from ..base.work import Work
from ..sources.files import File
from .sparse import Sparse


def as_array(value: Any, origin: str) -> LazyArray | Sparse | None:
    """None where `value` is no array."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.layout != torch.strided:
            value = value.to_sparse_coo().coalesce()
            pairs = in_memory(value.indices().numpy().T, origin)
            return Sparse((value.shape[0], value.shape[1]), pairs, in_memory(_numpy(value.values(), origin), origin))
        return in_memory(_numpy(value, origin), origin)
    if hasattr(value, "tocoo"):
        coo = value.tocoo()
        pairs = paired(in_memory(coo.row, origin), in_memory(coo.col, origin))
        return Sparse(coo.shape, pairs, in_memory(coo.data, origin))
    if isinstance(value, np.ndarray | np.number | int | float | list):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # a ragged list
            return in_memory(np.asarray(value), origin)
    return None


def _numpy(tensor: Any, origin: str) -> np.ndarray:
    try:
        return _arrays.as_array(tensor, origin)
    except InvalidInputError:
        raise InvalidInputError(f"{origin} has dtype {tensor.dtype}, which a table cannot hold") from None


def is_pyg(value: Any) -> bool:
    return hasattr(value, "node_stores") and hasattr(value, "to_dict")


def flatten(work: Work, value: Any, origin: str, name: str = "") -> dict[str, LazyArray | Sparse]:
    """Name every array inside `value`: nested keys are joined with slashes, and so are the parts of an edge type."""
    has_types = is_pyg(value)
    if has_types:
        value = value.to_dict()
    if not isinstance(value, Mapping):
        where = f"{origin}/{name}".rstrip("/")
        array = as_array(value, where)
        if array is None and value is not None:
            work.note(f"skipped {where}: a {type(value).__name__} is not an array")
        return {} if array is None else {name: array}
    if name.count("/") > 16:
        raise InvalidInputError(f"{origin}: its dictionaries nest without end")
    arrays, parts = {}, set()
    for key, item in value.items():
        part = _type_name(work, key) if has_types or isinstance(key, tuple) else str(key)
        if part in parts:
            raise InvalidInputError(f"{origin}: two of its keys would both be stored as {part}; rename one")
        parts.add(part)
        arrays.update(flatten(work, item, origin, name if part == "_global_store" else f"{name}/{part}".lstrip("/")))
    return arrays


def _type_name(work: Work, key: Any) -> str:
    words = list(map(str, key if isinstance(key, tuple) else [key]))
    name = "/".join(word.replace("/", "_") for word in words)
    if name != "/".join(words):
        work.note(f"stored {key!r} as {name}, since slashes part a store's names")
    return name


def _allowed_globals(needs_pyg: bool) -> list[Any]:
    """Beyond tensors: NumPy's numeric arrays, in which OGB saves its splits, and PyG's containers."""
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLefd"}]
    allowed += [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    if needs_pyg:
        from torch_geometric.data import data, hetero_data, storage

        allowed += [data.Data, data.DataEdgeAttr, data.DataTensorAttr, hetero_data.HeteroData]
        allowed += [storage.BaseStorage, storage.GlobalStorage, storage.NodeStorage, storage.EdgeStorage]
    return allowed


def read_pt(file: File) -> dict[str, LazyArray | Sparse]:
    try:
        import torch
    except ImportError:
        raise InvalidInputError(f"{file.origin} is a torch file; install torch 2.6 or later to read it") from None
    if torch.__version__ < "2.6":  # before that, weights_only could be made to run code
        raise InvalidInputError(f"reading {file.origin} safely needs torch 2.6 or later, not {torch.__version__}")

    is_zip = file.head(2) == b"PK"
    stream = file.work.resources.enter_context(file.seekable())
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(stream) if is_zip else []
        stream.seek(0)
        needs_pyg = "torch_geometric" in sys.modules or any(name.startswith("torch_geometric.") for name in named)
        with torch.serialization.safe_globals(_allowed_globals(needs_pyg)), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.sparse.check_sparse_tensor_invariants():
                value = torch.load(file.path or stream, "cpu", weights_only=True, mmap=is_zip and bool(file.path))
    except ImportError:
        raise InvalidInputError(f"{file.origin} holds PyG objects; install torch_geometric to read it") from None
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise InvalidInputError(
            f"{file.origin} holds {culprit[1] if culprit else 'an object'}, and loading that could run code; "
            "save plain tensors or a dict of them"
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InvalidInputError(f"{file.origin} is truncated or damaged ({str(error).split('. ')[0]})") from None

    if isinstance(value, tuple) and len(value) in (2, 3) and (isinstance(value[0], Mapping) or is_pyg(value[0])):
        if value[1] is not None:  # PyG's processed file: the data, then how to slice it into graphs
            raise InvalidInputError(f"{file.origin} holds many graphs; join them with Batch.from_data_list first")
        value = value[0]
    return flatten(file.work, value, file.origin)
