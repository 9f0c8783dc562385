"""The few pieces of HTML that every view uses. Users' text enters a page only through `text`."""

from __future__ import annotations

import base64
import html
import struct
import zlib
from collections.abc import Sequence

import numpy as np

Color = tuple[int, int, int, int]  # with alpha, so that the page's own background shows through

SIDE = 320  # of a picture on the page, at most
RULE = "1px solid rgba(128,128,128,0.4)"
PAGE = "font-family:monospace;font-size:12px;line-height:1.5;overflow-x:auto"


def text(value: object, limit: int = 120) -> str:
    """Escaped, and cut to `limit` characters."""
    whole = str(value)
    cut = whole if len(whole) <= limit else whole[: limit - 1] + "…"
    # Jupyter would typeset what stands between two dollar signs in one element.
    return html.escape(cut.encode(errors="replace").decode()).replace("$", "<span>$</span>")


def faint(content: str) -> str:
    return f'<span style="opacity:0.7">{content}</span>'


def line(content: str) -> str:
    return f"<div>{content}</div>"


def row(content: str) -> str:
    """A line of a tree that does not open, aligned with those that do."""
    return f'<div style="padding-left:1.06em">{content}</div>'


def fold(summary: str, body: str, is_open: bool = False) -> str:
    return (
        f"<details{' open' * is_open}>"
        f'<summary style="cursor:pointer;display:list-item">{summary}</summary>'
        f'<div style="margin-left:4px;padding-left:14px;border-left:{RULE}">{body}</div></details>'
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def in_bytes(count: int) -> str:
    rounded = round(count, 3 - len(str(count)))  # first, or 999,999 would be 1e+03 kB
    power = min((len(str(rounded)) - 1) // 3, 4)
    return f"{rounded / 1000**power:g} {['B', 'kB', 'MB', 'GB', 'TB'][power]}"


def picture(
    codes: np.ndarray, palette: Sequence[Color], description: str, shape: Sequence[int]
) -> str:
    """A PNG with one pixel for each index into the palette, drawn in the proportions of `shape`."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width = codes.shape
    colors = np.array(palette, np.uint8)
    rows = np.pad(codes.astype(np.uint8), ((0, 0), (1, 0)))  # each row starts with filter type 0
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        [
            chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)),
            chunk(b"PLTE", colors[:, :3].tobytes()),
            chunk(b"tRNS", colors[:, 3].tobytes()),
            chunk(b"IDAT", zlib.compress(rows.tobytes())),
            chunk(b"IEND", b""),
        ]
    )
    zoom = SIDE // max(shape) or SIDE / max(shape)
    size = "height:{:.0f}px;width:{:.0f}px".format(*(max(n * zoom, 16) for n in shape))
    return (
        f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}" '
        f'style="display:block;margin:4px 0;{size};image-rendering:pixelated;border:{RULE};'
        'box-sizing:content-box;background:none">'
    )
