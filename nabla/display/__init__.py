"""Values as static HTML: no script and no style sheet, and no colour that assumes a theme."""

from .tree import render

__all__ = ["render"]
