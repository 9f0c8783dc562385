"""A Program as text, and as a graph whose data flows down the page."""

from __future__ import annotations

import html
import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ..ir import Program, Var
from .markup import counted, faint, fold, line, text

MAX_NODES, MAX_LINES = 80, 200
CHARACTER, HEIGHT, PITCH, GAP = 6.7, 32, 54, 10  # pixels
END, VALUE, DERIVATIVE = "128,128,128", "45,125,245", "235,80,50"


@dataclass(eq=False)
class Box:
    """A box, or with no label a place where an edge crosses a layer."""

    label: str = ""
    detail: str = ""
    color: str = END
    tip: str = ""
    parents: list[Box] = field(default_factory=list)
    layer: int = 0
    x: float = 0.0

    @property
    def width(self) -> float:
        return CHARACTER * max(len(self.label), len(self.detail)) + 12 if self.label else 0


def _nodes(program: Program) -> tuple[list[Box], bool]:
    """The boxes, each after its parents, and whether they are all there."""
    inputs = {v: i for i, v in enumerate(program.inputs, 1)}
    nodes: list[Box] = []
    source: dict[Any, Box] = {}

    def add(node: Box, operands: Any, results: Any) -> bool:
        variables = [v for v in dict.fromkeys(operands) if isinstance(v, Var)]
        fresh = [v for v in variables if v not in source]
        if len(nodes) + len(fresh) >= MAX_NODES:
            return False
        source.update({v: Box(f"%a{inputs[v]}", str(v.type)[:40]) for v in fresh})
        node.parents = list(dict.fromkeys(source[v] for v in variables))
        nodes.extend([*(source[v] for v in fresh), node])
        source.update(dict.fromkeys(results, node))
        return True

    for primitive, operands, results, _, origin in program.equations:
        detail = str(results[0].type)[:40] if len(results) == 1 else counted(len(results), "result")
        color = DERIVATIVE if origin and origin.derivative else VALUE
        if not add(Box(str(primitive), detail, color, str(origin or "")), operands, results):
            return nodes, False
    outputs = enumerate(program.outputs, 1)
    return nodes, all(add(Box(f"result {i}", str(v.type)[:40]), [v], []) for i, v in outputs)


def _layers(nodes: list[Box]) -> list[list[Box]]:
    """Puts each box below its parents, and routes long edges between the boxes that they pass."""
    children = defaultdict(list)
    for node in nodes:
        node.layer = max((parent.layer + 1 for parent in node.parents), default=0)
        for parent in node.parents:
            children[parent].append(node)
    for node in reversed(nodes):  # and then just above its first use
        node.layer = min((child.layer - 1 for child in children[node]), default=node.layer)
    layers: list[list[Box]] = [[] for _ in range(max(node.layer for node in nodes) + 1)]
    chains = {node: [node] for node in nodes}
    for node in nodes:
        layers[node.layer].append(node)
        for i, parent in enumerate(node.parents):
            chain = chains[parent]
            while chain[-1].layer < node.layer - 1:
                chain.append(Box(parents=[chain[-1]], layer=chain[-1].layer + 1))
                layers[chain[-1].layer].append(chain[-1])
            node.parents[i] = chain[node.layer - 1 - parent.layer]
    return layers


def _place(layers: list[list[Box]]) -> None:
    """Sweeps down and up, moving each node towards its neighbours in the layer before."""

    def settle(layer: list[Box], neighbours: dict[Box, list[Box]]) -> None:
        wish = {
            n: sum(m.x for m in near) / len(near) if near else n.x for n, near in neighbours.items()
        }
        layer.sort(key=wish.__getitem__)
        edge = -math.inf
        for node in layer:
            node.x = max(wish[node], edge + node.width / 2)
            edge = node.x + node.width / 2 + GAP
        drift = sum(node.x - wish[node] for node in layer) / len(layer)
        for node in layer:
            node.x -= drift

    for _ in range(4):
        for layer in layers:
            settle(layer, {node: node.parents for node in layer})
        for below, layer in pairwise(reversed(layers)):
            children: dict[Box, list[Box]] = {node: [] for node in layer}
            for child in below:
                for parent in child.parents:
                    children[parent].append(child)
            settle(layer, children)


def _drawing(nodes: list[Box]) -> str:
    _place(layers := _layers(nodes))
    everything = [node for layer in layers for node in layer]
    left = min(node.x - node.width / 2 for node in everything) - 2
    width = max(node.x + node.width / 2 for node in everything) + 2 - left
    edges, boxes = [], []
    for node in everything:
        x, y = round(node.x - left), node.layer * PITCH + 1
        for parent in node.parents:
            start, top, middle = (
                round(parent.x - left),
                y - PITCH + HEIGHT,
                y - (PITCH - HEIGHT) // 2,
            )
            edges.append(f"M{start} {top}C{start} {middle} {x} {middle} {x} {y}")
        if not node.label:
            edges.append(f"v{HEIGHT}")
            continue
        boxes.append(
            f"<g><title>{html.escape(node.tip[-200:])}</title>"
            f'<rect x="{x - node.width / 2:.0f}" y="{y}" width="{node.width:.0f}" height="{HEIGHT}"'
            f' rx="5" fill="rgba({node.color},0.2)" stroke="rgb({node.color})"/>'
            f'<text x="{x}" y="{y + 13}" font-weight="bold">{html.escape(node.label)}</text>'
            f'<text x="{x}" y="{y + 26}" opacity="0.75">{html.escape(node.detail)}</text></g>'
        )
    return (
        f'<svg width="{width:.0f}" height="{(len(layers) - 1) * PITCH + HEIGHT + 2}" role="img" '
        'font-size="11" text-anchor="middle" fill="currentColor" style="max-width:none">'
        f'<path d="{"".join(edges)}" fill="none" stroke="currentColor" opacity="0.55"/>'
        f"{''.join(boxes)}</svg>"
    )


def program_view(program: Program) -> str:
    """In the graph a loop, a branch or a call is one box; the text shows what it holds."""
    lines = str(program).splitlines()
    listing = "\n".join(text(row, 200) for row in lines[:MAX_LINES])
    if len(lines) > MAX_LINES:
        listing += f"\n… and {counted(len(lines) - MAX_LINES, 'more line')}"
    style = "margin:4px 0;font:inherit;color:inherit;background:none;white-space:pre"
    view = fold("text", f'<pre style="{style}">{listing}</pre>', is_open=len(lines) <= 40)
    nodes, whole = _nodes(program)
    if not nodes:
        return view
    notes = [] if whole else [f"only the first {len(nodes)} nodes"]
    notes += ["derivatives are red"] * any(node.color == DERIVATIVE for node in nodes)
    graph = line(faint("; ".join(notes))) + _drawing(nodes)
    return view + fold("graph", graph, is_open=len(nodes) <= 25)
