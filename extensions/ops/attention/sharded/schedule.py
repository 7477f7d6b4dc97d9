"""Which rank attends from which queries to which keys, and when. Only integers are used here.

Each rank works out its own part from the global sizes, so that all agree without a word.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernel_loader.extensions.ops.attention.options import Window

Spans = tuple[range, ...]  # the tokens that a rank's tensor holds, in its order

_UNBOUNDED = 2**62
_FEWEST_STEPS = 8  # so that the keys on their way are a small share of all, even with two ranks
_WORTH_MOVING_QUERIES = 1.1  # the gain in speed


class Band(NamedTuple):
    """Query `i` sees the keys from `i + lowest` to `i + highest`."""

    lowest: int
    highest: int

    @classmethod
    def of(cls, queries: int, keys: int, causal: bool, window: Window | None) -> "Band":
        left, right = window or (-1, -1)
        right = 0 if causal else right
        return cls(
            keys - queries - left if left >= 0 else -_UNBOUNDED,
            keys - queries + right if right >= 0 else _UNBOUNDED,
        )

    def pairs(self, rows: range, keys: range) -> int:
        """How many scores these queries and keys have."""

        def triangle(side: int) -> int:
            return max(side, 0) * (side + 1) // 2

        def up_to(ahead: int) -> int:
            first, last = rows.start + ahead, rows.stop + ahead
            from_start = triangle(last - keys.start) - triangle(first - keys.start)
            return from_start - triangle(last - keys.stop) + triangle(first - keys.stop)

        return up_to(self.highest) - up_to(self.lowest - 1)

    def calls(self, rows: range, keys: range) -> Iterator[tuple[range, range, dict[str, Any]]]:
        """Queries, keys and options of calls that have just these scores, and no idle token.

        A call aligns its diagonal to its own last query and key. So the queries that see up to
        the last key get a call of their own, and the others need only `causal`.
        """
        for part in (
            overlap(rows, range(keys.start - self.highest, keys.stop - self.highest)),
            overlap(rows, range(keys.stop - self.highest, keys.stop - self.lowest)),
        ):
            if not part or not keys:
                continue
            seen = overlap(keys, range(part.start + self.lowest, part.stop + self.highest))
            options: dict[str, Any] = {}
            if part.start + self.highest < seen.stop - 1:
                options["causal"] = True
            if (left := seen.stop - part.stop - self.lowest) < len(seen) - 1:
                options["window"] = (left, -1)
            yield part, seen, options


class Block(NamedTuple):
    """One call of the kernel."""

    rows: slice  # of the queries that the rank works on
    keys: slice  # of a piece
    options: dict[str, Any]


class Piece(NamedTuple):
    """Adjacent keys that one rank holds and another, or the same one, attends to."""

    owner: int
    user: int
    keys: slice  # of the owner's shard
    blocks: tuple[Block, ...]


class Step(NamedTuple):
    used: tuple[Piece, ...]  # by this rank
    lent: tuple[Piece, ...]  # to others, in the order in which each of them uses them


class Schedule(NamedTuple):
    held: tuple[Spans, ...]  # by rank: the queries of its shard
    worked: tuple[Spans, ...]  # by rank: the queries that it attends from
    steps: tuple[Step, ...]  # as many on every rank


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def within(part: range, whole: range, offset: int = 0) -> slice:
    """Where `part` lies in a tensor that holds `whole` from `offset` on."""
    return slice(offset + part.start - whole.start, offset + part.stop - whole.start)


def with_offsets(spans: Spans) -> Iterator[tuple[range, int]]:
    return zip(spans, itertools.accumulate(map(len, spans), initial=0), strict=False)


def shards(length: int, ranks: int) -> Spans:
    """As DTensor cuts them: the last ones may be short or empty."""
    most = -(-length // ranks)
    return tuple(range(length)[rank * most : (rank + 1) * most] for rank in range(ranks))


@functools.lru_cache(maxsize=64)
def schedule_for(queries: int, keys: int, band: Band, ranks: int, rank: int) -> Schedule:
    """Each shard of keys visits the next rank, then the one after, a part at a time.

    Where that would leave the work uneven, as causality does, the sequence is folded: a rank takes
    early queries with the late ones that mirror them, and a step does the same with the keys.
    """
    query_shards, key_shards = shards(queries, ranks), shards(keys, ranks)
    held = tuple((shard,) for shard in query_shards)
    folds = _folding_pays(query_shards, range(keys), band)
    worked = _folded(query_shards, band) if folds else held
    parts = -(-_FEWEST_STEPS // ranks)

    def pieces(user: int, distance: int, part: int) -> Iterator[Piece]:
        owner = (user - distance) % ranks
        if folds:
            mirror = ranks - 1 - owner
            taken = [(owner, part, 2 * parts), (mirror, 2 * parts - 1 - part, 2 * parts)]
        else:
            taken = [(owner, part, parts)]
        for source, index, count in taken:
            shard = key_shards[source]
            needed, blocks = _blocks(worked[user], _part(shard, index, count), band)
            if blocks:
                yield Piece(source, user, within(needed, shard), blocks)

    steps = []
    for distance, part in itertools.product(range(ranks), range(parts)):
        users = {(rank + distance) % ranks, (ranks - 1 - rank + distance) % ranks} - {rank}
        others = (piece for user in sorted(users) for piece in pieces(user, distance, part))
        lent = tuple(piece for piece in others if piece.owner == rank)
        steps.append(Step(tuple(pieces(rank, distance, part)), lent))
    return Schedule(held, worked, tuple(steps))


def _folding_pays(query_shards: Spans, keys: range, band: Band) -> bool:
    """Ranks keep in step, and folded steps are alike only on one side of the band."""
    rows = range(query_shards[-1].stop)
    sides = (band._replace(lowest=-_UNBOUNDED), band._replace(highest=_UNBOUNDED))
    folded = min(side.pairs(rows, keys) for side in sides) / len(query_shards)
    return max(band.pairs(shard, keys) for shard in query_shards) > _WORTH_MOVING_QUERIES * folded


def _folded(query_shards: Spans, band: Band) -> tuple[Spans, ...]:
    """Each rank keeps the first half of an even shard. Queries that see no key stay at home."""
    count, rows = 2 * len(query_shards), range(query_shards[-1].stop)
    blind, seeing = rows[: max(-band.highest, 0)], rows[max(-band.highest, 0) :]
    return tuple(
        (
            overlap(shard, blind),
            _part(seeing, 2 * rank, count),
            _part(seeing, count - 1 - 2 * rank, count),
        )
        for rank, shard in enumerate(query_shards)
    )


def _part(whole: range, index: int, count: int) -> range:
    return whole[len(whole) * index // count : len(whole) * (index + 1) // count]


def _blocks(spans: Spans, keys: range, band: Band) -> tuple[range, tuple[Block, ...]]:
    """The keys that these queries need, and the calls on them."""
    calls = [
        (within(rows, span, offset), seen, options)
        for span, offset in with_offsets(spans)
        for rows, seen, options in band.calls(span, keys)
    ]
    if not calls:
        return range(0), ()
    needed = range(min(seen.start for _, seen, _ in calls), max(seen.stop for _, seen, _ in calls))
    return needed, tuple(Block(rows, within(seen, needed), given) for rows, seen, given in calls)
