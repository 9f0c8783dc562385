"""The layout of buffers that both backends use."""

import itertools
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from nabla.backends.arena import ALIGNMENT, place

STEPS = st.integers(0, 12)
BUFFERS = st.lists(st.tuples(st.tuples(STEPS, STEPS).map(sorted), st.integers(0, 500)), max_size=20)


@settings(derandomize=True, deadline=None)
@given(BUFFERS, st.sampled_from([math.inf, 1000]))
def test_buffers_in_use_together_do_not_overlap(buffers, limit):
    spans, sizes = dict(enumerate(span for span, _ in buffers)), [size for _, size in buffers]
    offsets, total = place(spans, sizes.__getitem__, limit)
    assert total <= limit and (limit < math.inf or offsets.keys() == spans.keys())
    assert all(at % ALIGNMENT == 0 and at + sizes[b] <= total for b, at in offsets.items())
    for a, b in itertools.combinations(sorted(offsets, key=offsets.get), 2):
        apart = spans[a][1] < spans[b][0] or spans[b][1] < spans[a][0]
        assert apart or offsets[a] + sizes[a] <= offsets[b]


def test_neighbouring_gaps_are_joined_and_used_again():
    spans = {"a": (0, 1), "b": (0, 1), "kept": (0, 2), "wide": (2, 2)}
    offsets, total = place(spans, lambda name: 100 if name == "wide" else 50)
    assert (offsets, total) == ({"a": 0, "b": 64, "kept": 128, "wide": 0}, 192)
