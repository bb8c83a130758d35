"""A model of what a power cut may leave: only what was synced is certain."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from featuredb.io import fs

PAGE = 4096


class Moment(NamedTuple):
    """Names are {inode: path}, and contents are {inode: bytes, or None for a folder}."""

    operation: str
    names: dict
    contents: dict
    synced_names: dict
    synced_contents: dict


class Disk:
    """Records a Moment after every operation under `root`. The `skipped`-th sync has no effect."""

    def __init__(self, root, patch, skipped=None, unsynced=()):
        self.root, self.moments, self.syncs, self._skipped, self._open = root, [], 0, skipped, {}
        self.commits_sync = True
        self._names, self._contents = self._look()
        for path in unsynced:
            del self._contents[path.stat().st_ino]
        for name in ("create", "write", "allocate", "make_folder", "rename", "remove", "commit", "sync", "sync_path"):
            patch.setattr(fs, name, self._watching(name, getattr(fs, name)))

    def close(self):
        for fd in self._open.values():
            os.close(fd)

    def _look(self):
        names = {path.stat().st_ino: path.relative_to(self.root) for path in self.root.rglob("*")}
        for inode in names.keys() - self._open.keys():  # held open, so that no inode's number is used twice
            self._open[inode] = os.open(self.root / names[inode], os.O_RDONLY)
        paths = {inode: self.root / name for inode, name in names.items()}
        return names, {inode: None if path.is_dir() else path.read_bytes() for inode, path in paths.items()}

    def _watching(self, name, operation):
        def call(target, *arguments, **options):
            result = operation(target, *arguments, **options)
            names, contents = self._look()
            if name == "commit":  # before LMDB's last sync, anything may have reached the disk
                self.moments.append(Moment("before commit", names, contents, dict(self._names), dict(self._contents)))
            if name.startswith("sync"):
                self.syncs += 1
            if (name == "commit" and self.commits_sync) or (
                name.startswith("sync") and self.syncs - 1 != self._skipped
            ):
                self._sync(target, names, contents)
            self.moments.append(Moment(name, names, contents, dict(self._names), dict(self._contents)))
            return result

        return call

    def _sync(self, target, names, contents):
        if isinstance(target, Path) and target.is_dir():
            folder = target.relative_to(self.root)
            self._names = {inode: name for inode, name in self._names.items() if name.parent != folder}
            self._names |= {inode: name for inode, name in names.items() if name.parent == folder}
        else:
            inode = os.stat(target).st_ino
            self._contents[inode] = contents[inode]


def _torn(old, new, rng):
    pages = [(old if rng.random() < 0.5 else new)[at : at + PAGE].ljust(PAGE, b"\0") for at in range(0, len(new), PAGE)]
    return b"".join(pages)[: len(new)]


def images(moment, rng):
    """Ways that the disk could be: unsynced names lost or kept, and unsynced contents lost, kept or torn."""
    pending = [i for i in {*moment.names, *moment.synced_names} if moment.names.get(i) != moment.synced_names.get(i)]
    choices = [((), "lost"), (pending, "lost"), (pending, "kept"), ([i for i in pending if rng.random() < 0.5], "torn")]
    if moment.operation in ("commit", "rename", "remove"):
        choices += [([inode], "lost") for inode in pending]
    for kept_names, fate in choices:
        image = {}
        for inode, name in (moment.synced_names | {inode: moment.names.get(inode) for inode in kept_names}).items():
            old = moment.synced_contents.get(inode, b"whatever was there")
            new = moment.contents.get(inode, old)
            if name is None:
                continue
            if new is None or fate == "kept":
                image[name] = new
            elif fate == "torn" and name.name == "catalog.mdb":  # LMDB writes its two meta pages only after a sync
                image[name] = old[: 2 * PAGE] + _torn(old, new, rng)[2 * PAGE :]
            else:
                image[name] = _torn(old, new, rng) if fate == "torn" else old
        yield {name: data for name, data in image.items() if all(up in image for up in list(name.parents)[:-1])}


def restore(image, root):
    shutil.rmtree(root)
    root.mkdir()
    for name, data in sorted(image.items()):
        (root / name).mkdir() if data is None else (root / name).write_bytes(data)
