"""Failures as values, so that all who take part in a step have left it before one of them is raised."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from slime.core.errors import RunError

T = TypeVar("T")
_MOST_SHOWN = 8


def attempt(work: Callable[..., T], *arguments: Any, **options: Any) -> T | RunError:
    try:
        return work(*arguments, **options)
    except RunError as error:
        return RunError(str(error))  # without the frames, and what they hold


def settled(outcomes: Iterable[T | RunError]) -> list[T]:
    """Raises each distinct failure at once: one is the cause, and the others may be its echoes."""
    results = list(outcomes)
    if failures := dict.fromkeys(str(result) for result in results if isinstance(result, RunError)):
        raise RunError("\n".join(list(failures)[:_MOST_SHOWN]))
    return [result for result in results if not isinstance(result, RunError)]
