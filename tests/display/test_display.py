"""What a notebook shows, read back with an XML parser and Pillow."""

import base64
import io
import re
import subprocess
import sys
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import nabla as nb
from nabla import nn


def page(x):
    """Fails unless every tag is closed and all text is escaped."""
    html = (x if hasattr(x, "_repr_html_") else nb.show(x))._repr_html_()
    assert len(html) < 350_000
    html = re.sub("(<img [^>]*)>", r"\1/>", html).replace("<details open>", '<details open="">')
    return ElementTree.fromstring(html)


def words(x):
    return "".join(page(x).itertext())


def cells(x):
    return [td for td in page(x).iter("td") if "background" in td.get("style")]


def pixels(x):
    data = base64.b64decode(page(x).find(".//img").get("src").split(",")[1])
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGBA")).astype(int)


def test_a_matrix_shows_its_values_with_a_hue_for_sign_and_a_depth_for_size():
    found = cells(nb.asarray([[4.0, 1.25, 0.0], [-4.0, np.nan, -np.inf]]))
    assert [td.text for td in found] == ["4", "1.25", "0", "-4", "nan", "-inf"]
    big, small, zero, negative, nan, infinite = (
        [*map(float, re.search(r"rgba\((.*)\)", td.get("style"))[1].split(","))] for td in found
    )
    assert big[3] == negative[3] > small[3] > zero[3] == 0
    assert big[0] > big[2] and negative[0] < negative[2]
    assert nan == infinite and nan[:3] not in (big[:3], negative[:3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "dtype, values, texts",
    [
        ("bool", [True, False], ["True", "False"]),
        ("bfloat16", [1.5, np.nan], ["1.5", "nan"]),
        ("float16", [np.inf, np.nan], ["inf", "nan"]),
        ("float64", [1.7e308, -5e-324], ["1.7e+308", "-4.941e-324"]),
        ("int8", [-128, 0], ["-128", "0"]),
        ("uint64", [2**64 - 1, 0], [str(2**64 - 1), "0"]),
    ],
)
def test_every_kind_of_dtype(dtype, values, texts):
    x = nb.asarray(values, dtype)
    assert [td.text for td in cells(x)] == texts
    assert pixels(nb.tile(x, (200, 100))).shape == (100, 100, 4)


def test_scalars_empty_arrays_and_higher_ranks():
    assert words(nb.asarray(2.5)) == "f32[] 2.5" and words(nb.zeros((0, 3))) == "f32[0,3] empty"
    x = nb.arange(10.0).reshape(5, 2, 1, 1)
    assert [td.text for td in cells(x)] == ["0", "1", "2"]
    assert "[1, 0, :, :]" in words(x) and "7 more slices" in words(x)


def test_traced_values_show_their_type_and_leave_the_transform_alone():
    seen, leaked = [], []

    def f(x):
        seen.append(words({"x": x}))
        leaked.append(x)
        return x.sum()

    dynamic = nb.compile(f, dynamic_dims={0: {0: "n"}}, fullgraph=True)
    assert dynamic(nb.ones(2)) == 2 and dynamic(nb.ones(3)) == 3
    nb.vmap(f)(nb.ones((3, 2)))
    assert nb.grad(f)(nb.full((2,), 7.5)).tolist() == [1, 1]
    assert len(seen) == 3 and "f32[n] traced" in seen[0] and "f32[2] traced" in seen[1]
    assert "7.5" in seen[2] and "traced" in words(leaked[-1])


def test_a_large_matrix_keeps_a_lone_spike_and_a_lone_nan():
    x = np.zeros((1000, 500), np.float32)
    x[803, 41], x[5, 499], x[999, 0] = -3, np.nan, 1
    image = pixels(x)
    assert np.argwhere(image[..., 3]).tolist() == [[0, 124], [100, 10], [124, 0]]
    assert image[100, 10, 2] > image[100, 10, 0] and image[100, 10, 3] == 255
    assert "from -3 to 1, 1 NaN or infinite" in words(x)
    assert len(cells(x)) == 64 and cells(x)[56].text == "1"


@pytest.mark.parametrize("shape", [(10**6, 10**6), (10**11,), (10**10, 2), (10**9, 10**3, 2, 2)])
def test_a_huge_array_is_never_read_whole(shape):
    assert re.search("in a sample of|more slices", words(np.broadcast_to(np.int8(1), shape)))


def test_a_module_counts_a_tied_weight_once_and_marks_what_is_not_trained():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Linear(4, 4))
    first, _, last = (child for _, child in model.named_children())
    last.weight, last.bias.requires_grad = first.weight, False
    titles = ["".join(summary.itertext()) for summary in page(model).iter("summary")]
    assert titles[0] == "Sequential() 32 parameters, 4 frozen, 8 in buffers, 160 B"
    assert {"weight: f32[4,4]", "running_var: f32[4] buffer", "bias: f32[1,4] frozen"} < {*titles}


def test_a_pytree_shows_names_shapes_and_counts():
    @dataclass
    class State:
        moments: list
        step: int

    text = words({"state": State([nb.ones((2, 3)), np.ones(4), None], 7)})
    assert text.startswith('dict 2 arrays, 10 elements, 56 B["state"]: State')
    assert all(part in text for part in ["[1]: f64[4]", "[2]: None", ".step: 7"])


def test_wide_deep_and_circular_trees_stay_small():
    assert "99,950 more" in words([nb.ones(2)] * 100_000)
    assert "2,500 arrays" in words([[np.ones((9, 9)) for _ in range(50)] for _ in range(50)])
    doubled = circular = [nb.ones(1)]
    for _ in range(200):
        doubled = [doubled, doubled]
    circular.append(circular)
    assert "1 array" in words(doubled) and "1 array" in words(circular)
    assert len(repr(nb.show(doubled))) < 1000


def test_names_stay_text():
    name = "<b x='1'>&$a$</b>"
    module = type(name, (nn.Module,), {"extra_repr": lambda self: name})()
    setattr(module, name, nb.ones(1))
    assert words(module).count(name) == 3 and words({name: name}).count(name) == 2
    assert not any(text.count("$") > 1 for text in page(module).itertext())
    f = eval(
        compile("lambda x: (nb.debug.print(name), -x)[1]", name, "eval"), {"nb": nb, "name": name}
    )
    program = page(nb.trace(f, nb.ones(2)))
    assert f"{name}:1" in [title.text for title in program.iter("title")]
    assert not program.findall(".//*[@x='1'][.='&$a$']")


def test_a_program_shows_its_text_and_a_graph_with_an_edge_for_each_operand():
    program = nb.trace(lambda x, y: nb.sin(x) * nb.cos(y), nb.ones(2), nb.ones(2))
    view = page(program)
    assert "".join(view.find(".//pre").itertext()) == str(program)
    labels = [g.find("text") for g in view.iter("g")]
    at = {t.text: (int(t.get("x")), int(t.get("y"))) for t in labels}
    nearest = lambda x, y: min(at, key=lambda k: abs(at[k][0] - int(x)) + abs(at[k][1] - int(y)))
    curves = re.findall(r"M(\d+) (\d+)C(?:\d+ ){4}(\d+) (\d+)", view.find(".//path").get("d"))
    edges = {f"{nearest(*c[:2])} > {nearest(*c[2:])}" for c in curves}
    assert edges == {"%a1 > sin", "%a2 > cos", "sin > mul", "cos > mul", "mul > result 1"}


def test_long_and_empty_programs_and_boxes_that_never_overlap():
    def f(x):
        for _ in range(100):
            x = nb.sin(x) * x
        return nb.scan(lambda c, v: (c + v, c), 0.0, x)[0]

    program = nb.trace(nb.grad(f), nb.ones(2))
    assert "more lines" in words(program) and "only the first 80 nodes" in words(program)
    boxes = sorted([int(r.get(k)) for k in ("y", "x", "width")] for r in page(program).iter("rect"))
    assert all(a[0] < b[0] or a[1] + a[2] < b[1] for a, b in zip(boxes, boxes[1:]))
    assert "0 equations" in words(nb.trace(lambda: None))
    assert "result 2" in words(nb.trace(lambda x: (x, nb.asarray(1.0)), nb.ones(2)))


def test_a_sparse_hessian_shows_its_pattern():
    chain = lambda x: nb.sum((x[1:] * x[:-1]) ** 2)
    band = lambda n: abs(np.subtract.outer(range(n), range(n))) <= 1
    small, large = (nb.sparse_hessian(chain)(nb.zeros(n)) for n in (10, 12_800))
    assert np.array_equal(pixels(small)[..., 3] > 0, band(10)) and "28 stored" in words(small)
    assert np.array_equal(pixels(large)[..., 3] > 0, band(128))


def test_importing_nabla_does_not_import_the_views():
    code = "import sys, nabla; nabla.show([]); assert 'nabla.display.tree' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
