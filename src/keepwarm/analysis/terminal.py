"""How every command lays out a table."""

from typing import Any

from rich.table import Column, Table
from rich.text import Text


def grid(*columns: str | Column, title: str | Text | None = None, tight: bool = False, **options: Any) -> Table:
    """A tight table has one space between its columns, where others have two."""
    return Table(*columns, title=title, box=None, pad_edge=False, padding=(0, 1, 0, 0 if tight else 1), **options)


def numbers(*headings: str | Text, **options: Any) -> list[Column]:
    return [Column(heading, justify="right", **options) for heading in headings]
