"""Drawing from a neighbourhood that has no index and is too large to hold, as its pieces go by."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..io.sampling import EDGE, Rules


def narrowed(pieces: Iterable[np.ndarray], rules: Rules, seed: int) -> tuple[np.ndarray, bool]:
    """The few edges that matter, and whether they are the draw itself or only its candidates."""
    allowed = (edges[edges["weight"] > 0] for edges in pieces)
    if rules.fanout < 0:
        return np.concatenate(list(allowed)), True
    if rules.takes_last:
        return _latest(allowed, rules.fanout), False
    draw = _with_replacement if rules.replace else _without_replacement
    return draw(allowed, rules.fanout, np.random.default_rng(seed)), True


def _latest(pieces: Iterable[np.ndarray], count: int) -> np.ndarray:
    kept = np.empty(0, EDGE)
    for edges in pieces:
        kept = np.concatenate([kept, edges])
        kept = kept[np.lexsort((kept["e_id"], kept["src"], kept["time"]))[-count:]]
    return kept


def _without_replacement(pieces: Iterable[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """The edges with the highest log weight plus Gumbel noise are successive weighted draws."""
    kept = np.empty(0, EDGE)
    scores = np.empty(0)
    for edges in pieces:
        kept = np.concatenate([kept, edges])
        scores = np.concatenate([scores, np.log(edges["weight"]) + rng.gumbel(size=len(edges))])
        if len(kept) > count:
            best = np.sort(np.argpartition(scores, -count)[-count:])
            kept = kept[best]
            scores = scores[best]
    return kept


def _with_replacement(pieces: Iterable[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """Each draw moves to a piece with that piece's share of the weight so far."""
    kept = np.zeros(count, EDGE)
    log_total = -np.inf
    for edges in filter(len, pieces):
        largest = edges["weight"].max()
        shares = edges["weight"] / largest  # so that no sum overflows
        log_sum = np.log(largest) + np.log(shares.sum())
        log_total = np.logaddexp(log_total, log_sum)
        moves = rng.random(count) < np.exp(log_sum - log_total)
        kept[moves] = edges[rng.choice(len(edges), int(moves.sum()), p=shares / shares.sum())]
    return kept[kept["weight"] > 0]
