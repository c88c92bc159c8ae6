"""Facades over `quaver.torch` with the names and arguments of other libraries."""

__all__: list[str] = []  # each facade is imported by its own name
