"""A recommender whose embeddings are trained with a tenth of them in memory, beside the same in RAM and popularity."""

import argparse
import gzip
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import featuredb as fdb
from featuredb.adapters.torch import Embedding

GRAPH = "user/visits/item"
K = 20
DIM = 64
BATCH_PAIRS = 512
NEGATIVES = 256
RATE = 0.1
DEVIATION = 0.01
DECAY = 0.05


def read_pairs(path: Path) -> np.ndarray:
    """Each line is a user, and then its items."""
    with gzip.open(path, "rt") if path.suffix == ".gz" else path.open() as file:
        lines = [np.array(line.split(), np.int64) for line in file if line.strip()]
    return np.concatenate([np.stack(np.broadcast_arrays(line[0], line[1:])) for line in lines], 1)


def batches(pairs: np.ndarray, item_count: int, epochs: int, side: int) -> Iterator[np.ndarray]:
    """The users of each batch; or on side 1 their items, and then the negatives that they share."""
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        for chosen in np.array_split(rng.permutation(pairs.shape[1]), max(pairs.shape[1] // BATCH_PAIRS, 1)):
            negatives = rng.integers(item_count, size=NEGATIVES)
            yield np.r_[pairs[1, chosen], negatives] if side else pairs[0, chosen]


def loss(users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
    """A softmax over each user's item and the negatives."""
    visited, negatives = items.split([len(users), NEGATIVES])
    scores = torch.cat([(users * visited).sum(1, keepdim=True), users @ negatives.T], 1)
    return DECAY * (users.square().sum() + visited.square().sum()) - scores.log_softmax(1)[:, 0].sum()


def train_from_disk(user: Embedding, item: Embedding, pairs: np.ndarray, epochs: int) -> None:
    streams = [table.stream(batches(pairs, item.shape[0], epochs, side)) for side, table in enumerate((user, item))]
    for users, items in zip(*streams, strict=True):
        loss(users.features, items.features).backward()
        user.step()
        item.step()
    user.commit(item)


def train_in_ram(start: list[np.ndarray], pairs: np.ndarray, epochs: int) -> list[torch.Tensor]:
    torch.sparse.check_sparse_tensor_invariants.disable()
    user, item = (torch.nn.Embedding.from_pretrained(torch.tensor(rows), freeze=False, sparse=True) for rows in start)
    optimizer = torch.optim.Adagrad([user.weight, item.weight], RATE)
    for users, items in zip(*(batches(pairs, len(item.weight), epochs, side) for side in (0, 1)), strict=True):
        optimizer.zero_grad()
        loss(user(torch.from_numpy(users)), item(torch.from_numpy(items))).backward()
        optimizer.step()
    return [user.weight, item.weight]


def recall(db: fdb.Database, table: str, held_out: np.ndarray) -> float:
    """The mean over users of the share of their held-out items that are among their K best new ones."""
    best = db.top_k(f"user/{table}", f"item/{table}", K, exclude=GRAPH).ids
    is_found = (best[held_out[0]] == held_out[1][:, None]).any(1)
    counts = np.bincount(held_out[0])
    return float(np.mean(np.bincount(held_out[0], is_found)[counts > 0] / counts[counts > 0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="such as the train.txt of LightGCN's Gowalla; it may be gzipped")
    parser.add_argument("test", type=Path, nargs="?", help="its test.txt (default: hold out a tenth of train)")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--memory", default="10%")
    args = parser.parse_args()
    pairs = read_pairs(args.train)
    if args.test:
        held_out = read_pairs(args.test)
    else:
        held_out, pairs = np.split(np.random.default_rng(0).permutation(pairs, axis=1), [pairs.shape[1] // 10], 1)
    user_count, item_count = np.maximum(pairs.max(1), held_out.max(1)) + 1

    with tempfile.TemporaryDirectory(prefix="example-", dir=".") as folder:
        db = fdb.open(f"{folder}/g.fdb", "a")
        with db.write() as tx:
            tx.put_graph(GRAPH, pairs, (user_count, item_count))
            tx.put("user/popularity", np.ones((user_count, 1)))
            tx.put("item/popularity", np.bincount(pairs[1], minlength=item_count)[:, None].astype(float))
        print(f"popularity: Recall@{K} {recall(db, 'popularity', held_out):.4f}")

        user, item = (
            Embedding(db, f"{kind}/emb", dim=DIM, of=kind, init=DEVIATION, lr=RATE, memory=args.memory)
            for kind in ("user", "item")
        )
        started = time.perf_counter()
        in_ram = train_in_ram([db["user/emb"][:], db["item/emb"][:]], pairs, args.epochs)
        seconds = time.perf_counter() - started
        with db.write() as tx:
            tx.put("user/in_ram", in_ram[0])
            tx.put("item/in_ram", in_ram[1])
        print(f"torch in RAM, {seconds:.0f} s: Recall@{K} {recall(db, 'in_ram', held_out):.4f}")

        started = time.perf_counter()
        with user, item:
            train_from_disk(user, item, pairs, args.epochs)
            share = sum(table.explain()["rows_in_memory"] for table in (user, item)) / (user_count + item_count)
        seconds = time.perf_counter() - started
        print(f"{share:.1%} of the rows in memory, {seconds:.0f} s: Recall@{K} {recall(db, 'emb', held_out):.4f}")


if __name__ == "__main__":
    main()
