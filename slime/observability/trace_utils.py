"""Lets a plugin time its steps. Each is a dict in `sample.trace`, and so in the sample's dump."""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from slime.core.sample import Sample

F = TypeVar("F", bound=Callable[..., Any])


def trace_event(target: Any, name: str, *, attrs: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Record a moment on a sample, or on each of a list, and return the record."""
    record = {"name": name, "start": time.time(), "attrs": dict(attrs or {})}
    for sample in _samples_in(target):
        # A new list, since a copy of the sample may share the old one.
        vars(sample)["trace"] = [*(vars(sample).get("trace") or []), record]
    return record


@contextlib.contextmanager
def trace_span(target: Any, name: str, *, attrs: Mapping[str, Any] | None = None) -> Iterator[dict[str, Any]]:
    """Record the block's seconds, and the type of its error. Yields the attributes, for `update`."""
    record, began = trace_event(target, name, attrs=attrs), time.perf_counter()
    try:
        yield record["attrs"]
    except BaseException as error:
        record["error"] = type(error).__name__
        raise
    finally:
        record["seconds"] = time.perf_counter() - began


def trace_function(
    name: str,
    *,
    target: str | None = None,
    target_getter: Callable[..., Any] | None = None,
    attrs_getter: Callable[..., Mapping[str, Any] | None] | None = None,
) -> Callable[[F], F]:
    """Make each call a span of the parameter `target`, or else of all samples among its arguments.

    The two getters are called with the function's own arguments.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        if target and target not in signature.parameters:
            raise ValueError(f"trace_function: {function.__name__} has no parameter {target}.")

        def span(*args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[Any]:
            given = signature.bind(*args, **kwargs).arguments
            own = given.get(target) if target else list(given.values())
            own = target_getter(*args, **kwargs) if target_getter else own
            return trace_span(own, name, attrs=attrs_getter(*args, **kwargs) if attrs_getter else None)

        def call(*args: Any, **kwargs: Any) -> Any:
            with span(*args, **kwargs):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with span(*args, **kwargs):
                return await function(*args, **kwargs)

        return cast(F, functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call))

    return decorate


def _samples_in(target: Any) -> Iterator[Sample]:
    if isinstance(target, Sample):
        yield target
    elif isinstance(target, list | tuple):
        for item in target:
            yield from _samples_in(item)
