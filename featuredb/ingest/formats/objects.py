"""Arrays held by Python objects: NumPy, SciPy and torch values, PyG's `Data` and `HeteroData`, and .pt files."""

from __future__ import annotations

import collections
import contextlib
import enum
import pickle
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ... import _arrays
from ...errors import InvalidInputError
from ..base.lazy import LazyArray, in_memory, paired
from ..base.work import Work
from ..sources.files import File
from .sparse import Sparse

_MOST_NESTED_KEYS = 16  # any deeper, a dictionary is taken to hold itself


def as_array(value: Any, origin: str) -> LazyArray | Sparse | None:
    """None where `value` is no array."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.layout != torch.strided:
            value = value.to_sparse_coo().coalesce()
            pairs = in_memory(value.indices().numpy().T, origin)
            return Sparse(
                (value.shape[0], value.shape[1]), pairs, in_memory(_arrays.as_array(value.values(), origin), origin)
            )
        return in_memory(_arrays.as_array(value, origin), origin)
    if hasattr(value, "tocoo"):
        coo = value.tocoo()
        pairs = paired(in_memory(coo.row, origin), in_memory(coo.col, origin))
        return Sparse(coo.shape, pairs, in_memory(coo.data, origin))
    if isinstance(value, np.ndarray | np.number | int | float | list):
        with contextlib.suppress(ValueError, TypeError, RuntimeError):  # a ragged list
            return in_memory(np.asarray(value), origin)
    return None


def is_pyg(value: Any) -> bool:
    return hasattr(value, "node_stores") and hasattr(value, "to_dict")


class PygArrays(dict):
    """The arrays of one of PyG's objects, and that object. `later` are the other two results of RandomLinkSplit."""

    def __init__(self, work: Work, data: Any, origin: str, later: tuple = ()) -> None:
        notes = list(work.notes)
        super().__init__(flatten(work, data, origin))
        work.notes[:] = notes  # whoever takes the arrays says what they skip
        self.data = data
        self.origin = origin
        self.later = later


def is_link_split(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 3 and all(map(is_pyg, value))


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
    if name.count("/") > _MOST_NESTED_KEYS:
        raise InvalidInputError(f"{origin}: its dictionaries nest without end")
    arrays = {}
    parts = set()
    for key, item in value.items():
        part = type_name(work, key) if has_types or isinstance(key, tuple) else str(key)
        if part in parts:
            raise InvalidInputError(f"{origin}: two of its keys would both be stored as {part}; rename one")
        parts.add(part)
        arrays.update(flatten(work, item, origin, name if part == "_global_store" else f"{name}/{part}".lstrip("/")))
    return arrays


def type_name(work: Work, key: Any) -> str:
    words = list(map(str, key if isinstance(key, tuple) else [key]))
    name = "/".join(word.replace("/", "_") for word in words)
    if name != "/".join(words):
        work.note(f"stored {key!r} as {name}, since slashes part a store's names")
    return name


def _unbatched(_: type, base: type) -> Any:
    """An empty `Data` or `HeteroData` for a batch's attributes."""
    if base.__name__ not in ("Data", "HeteroData", "TemporalData"):
        raise pickle.UnpicklingError(f"GLOBAL {base.__name__}")
    return base()


def _plain_dict(*_: Any) -> dict:
    """torch's safe loader fills no defaultdict, in which PyG caches which attributes are whose."""
    return {}


def _enum_member(kind: Any, name: str) -> Any:
    """Stands in for getattr, by which early releases of Python 3.11 pickle the keys of that cache."""
    if not isinstance(kind, enum.EnumMeta) or name not in kind.__members__:
        raise pickle.UnpicklingError("GLOBAL getattr")
    return kind.__members__[name]


class _BatchMaker:
    """Stands in for the object that PyG's pickle calls to make a class for a batch."""

    def __new__(cls) -> Any:
        return _unbatched


def _allowed_globals(needs_pyg: bool) -> list[Any]:
    """Beyond tensors: NumPy's numeric arrays, in which OGB saves its splits, and PyG's containers."""
    rebuild = np.empty(0).__reduce__()[0]
    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLefd"}]
    allowed += [(rebuild, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    if needs_pyg:
        from torch_geometric.data import batch, data, hetero_data, storage, temporal

        allowed += [data.Data, data.DataEdgeAttr, data.DataTensorAttr, hetero_data.HeteroData]
        allowed += [storage.BaseStorage, storage.GlobalStorage, storage.NodeStorage, storage.EdgeStorage]
        allowed += [temporal.TemporalData, storage.AttrType, batch.Batch, _unbatched]
        allowed += [dict, set, (_plain_dict, "collections.defaultdict"), (_enum_member, "builtins.getattr")]
        allowed += [(_BatchMaker, "torch_geometric.data.batch.DynamicInheritanceGetter")]
    return allowed


@contextlib.contextmanager
def _allowing(serialization: Any, allowed: list[Any]) -> Iterator[None]:
    """As torch's `safe_globals`, but without the real defaultdict, which would rival its stand-in."""
    earlier = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    serialization.add_safe_globals([*(item for item in earlier if item is not collections.defaultdict), *allowed])
    try:
        yield
    finally:
        serialization.clear_safe_globals()
        serialization.add_safe_globals(earlier)


def _load_pt(file: File) -> Any:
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
        with _allowing(torch.serialization, _allowed_globals(needs_pyg)), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.sparse.check_sparse_tensor_invariants():
                return torch.load(file.path or stream, "cpu", weights_only=True, mmap=is_zip and bool(file.path))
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


def read_pt(file: File) -> dict[str, LazyArray | Sparse]:
    value = _load_pt(file)
    if is_link_split(value):
        return PygArrays(file.work, value[0], file.origin, tuple(value[1:]))
    if isinstance(value, tuple) and len(value) in (2, 3) and (isinstance(value[0], Mapping) or is_pyg(value[0])):
        if value[1] is not None:  # PyG's processed file: the data, then how to slice it into graphs
            raise InvalidInputError(f"{file.origin} holds many graphs; join them with Batch.from_data_list first")
        is_class = len(value) == 3 and isinstance(value[0], Mapping) and hasattr(value[2], "from_dict")
        value = value[2].from_dict(value[0]) if is_class else value[0]
    return PygArrays(file.work, value, file.origin) if is_pyg(value) else flatten(file.work, value, file.origin)
