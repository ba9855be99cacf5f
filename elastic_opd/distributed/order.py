"""Putting shards back in order. A missing or doubled member is an error, never a guess."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain
from typing import TypeVar

T = TypeVar("T")

_KEYS_NAMED = 20


def restore_global_order(
    shards: Iterable[Iterable[T]], *, ordered_keys: Iterable[Hashable], key: Callable[[T], Hashable]
) -> tuple[T, ...]:
    """The members of all shards, in the order of `ordered_keys`.

    Raises ValueError, naming the keys, unless the shards hold exactly one member for each key.
    """
    ordered_keys = tuple(ordered_keys)
    if repeated := _repeated(ordered_keys):
        raise ValueError(f"ordered_keys must be unique, but duplicate {_name(repeated)}")
    pairs = [(key(member), member) for member in chain.from_iterable(shards)]
    if faults := _faults([found for found, _ in pairs], ordered_keys):
        raise ValueError(f"the shards duplicate or omit members: {faults}")
    by_key = dict(pairs)
    return tuple(by_key[wanted] for wanted in ordered_keys)


def ordered_results(shards: Iterable[Iterable[tuple[int, T]]], expected: int) -> list[T]:
    """The results of `expected` tasks in task order, from each rank's (position, result) pairs.

    Raises RuntimeError, naming the positions, unless every task has exactly one result.
    """
    if expected < 0:
        raise ValueError(f"expected is the number of tasks, so it cannot be {expected}")
    pairs = list(chain.from_iterable(shards))
    if faults := _faults([position for position, _ in pairs], range(expected)):
        raise RuntimeError(f"missing or duplicate results among {expected} tasks: {faults}")
    by_position = dict(pairs)
    return [by_position[position] for position in range(expected)]


def _faults(found: Sequence[Hashable], wanted: Sequence[Hashable]) -> str:
    found_once, wanted_once = dict.fromkeys(found), set(wanted)
    faults = {
        "missing": [key for key in wanted if key not in found_once],
        "duplicate": _repeated(found),
        "unexpected": [key for key in found_once if key not in wanted_once],
    }
    return "; ".join(f"{fault} {_name(keys)}" for fault, keys in faults.items() if keys)


def _repeated(keys: Iterable[Hashable]) -> list[Hashable]:
    return [key for key, count in Counter(keys).items() if count > 1]


def _name(keys: Sequence[Hashable]) -> str:
    more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
    return f"{list(keys[:_KEYS_NAMED])}{more}"
