"""Colouring: columns that share no row can go through a linear map together, as one vector."""

import numpy as np

from .sets import Pattern


def long_rows(pattern: Pattern) -> np.ndarray:
    """The few rows that are better computed one by one, by the transposed map.

    A row needs as many colours as it has entries, so a single full one would spoil the rest.
    """
    lengths = pattern.row_lengths
    if lengths.max(initial=0) <= 8:
        return np.zeros(0, np.int64)
    order = np.argsort(-lengths, kind="stable")
    # Taking out the k longest rows costs k passes, and leaves as many colours as the next is long.
    passes = np.arange(len(order) + 1) + np.append(lengths[order], 0)
    count = int(passes.argmin())
    if 2 * passes[count] > passes[0]:  # too little gain to pay for the transposed map
        count = 0
    return np.sort(order[:count])


def color_columns(pattern: Pattern) -> np.ndarray:
    """A colour from 0 up for each column, such that no row has one colour twice."""
    width, least = pattern.shape[1], max(int(pattern.row_lengths.max(initial=0)), 1)
    if least >= width:
        return np.arange(width)
    # Bands and stencils are coloured by counting round, with a period near the least possible.
    # The longest row alone refutes most periods cheaply.
    sample = pattern.only(pattern.rows == pattern.row_lengths.argmax()) if least > 1 else pattern
    for period in range(least, least + min(least // 2, 16) + 1):
        if _has_period(sample, period) and _has_period(pattern, period):
            return np.arange(width) % period
    return _first_fit(pattern)


def _has_period(pattern: Pattern, period: int) -> bool:
    keys = np.sort(pattern.rows * period + pattern.columns % period)
    return bool((keys[1:] != keys[:-1]).all())


def _first_fit(pattern: Pattern) -> np.ndarray:
    """Gives each column in turn the first colour that its rows lack; a row's colours are bits.

    Each choice depends on the last. Rounds of independent choices in NumPy need more colours.
    """
    rows = pattern.rows[np.argsort(pattern.columns, kind="stable")].tolist()
    ends = np.bincount(pattern.columns, minlength=pattern.shape[1]).cumsum().tolist()
    taken, colors = [0] * pattern.shape[0], []
    for start, end in zip([0, *ends], ends):
        own, used = rows[start:end], 0
        for row in own:
            used |= taken[row]
        free = ~used & (used + 1)  # the lowest bit that is not set
        for row in own:
            taken[row] |= free
        colors.append(free.bit_length() - 1)
    return np.array(colors, np.int64)
