"""Turns a missing optional dependency into an error that says how to install it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def requires_extra(extra: str) -> Iterator[None]:
    """Wrap an integration's third-party imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This part of toolrt needs {error.name!r}, from the extra {extra!r}. "
            f'In toolrt\'s source folder, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
