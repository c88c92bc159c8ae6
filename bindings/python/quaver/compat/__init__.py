"""Facades over `quaver.torch` with the names and arguments of other libraries."""
