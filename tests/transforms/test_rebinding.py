"""A compiled function notices when something that it reads from outside is replaced."""

import collections
import cProfile
import functools
import gc
import profile
import sys
import sysconfig
import threading
import time
import types
import weakref

import numpy as np
import pytest

import nabla as nb
from nabla import nn

ONE = nb.ones(())


class Settings:
    scale = 1.0

    def scaled(self, x):
        return x * self.scale

    @property
    def factor(self):
        return self.scale

    compiled = nb.compile(scaled)


def total(tree):
    return sum(nb.tree_leaves(tree))


@pytest.mark.parametrize(
    "read",
    [
        lambda s: lambda x: x * s.scale,
        lambda s: lambda x: x * s.factor,
        lambda s: lambda x: s.scaled(x),
        lambda s: lambda x: s.compiled(x),
        lambda s: s.scaled,
        lambda s: nb.grad(lambda x: (lambda: x * s.scale)()),
    ],
)
def test_an_attribute(read):
    s = Settings()
    f = nb.compile(read(s))
    assert f(ONE).item() == 1
    s.unrelated = 5
    assert (f(ONE).item(), f.stats.misses) == (1, 1)
    for s.scale in (2.0, 3 * ONE):
        assert f(ONE).item() == float(s.scale)


def test_an_attribute_of_an_argument():
    s = Settings()
    assert [s.compiled(ONE).item() for s.scale in (2.0, 3.0)] == [2, 3]


def test_an_item_and_no_other():
    config = types.SimpleNamespace(params={"w": ONE, "step": 0})
    f = nb.compile(lambda x: x * config.params["w"])
    assert [f(ONE).item() for config.params["step"] in range(3)] == [1, 1, 1]
    assert f.stats.misses == 1
    config.params["w"] = 2 * ONE
    assert f(ONE).item() == 2


def test_a_container_that_is_used_whole():
    params = {"layers": [(ONE, ONE)]}
    f = nb.compile(lambda x: x * total(params))
    assert f(ONE).item() == 2
    params["layers"].append(ONE)
    assert f(ONE).item() == 3
    params = {"layers": list(params["layers"])}  # equal, but another
    assert f(ONE).item() == 3
    params["layers"][1] = 5.0
    assert (f(ONE).item(), f(ONE).item(), f.stats.misses) == (7, 7, 4)


def test_a_module_in_a_list_and_one_in_an_optimizer():
    layers = [nn.Dropout(0.5)]
    f = nb.compile(lambda x: layers[0].forward(x))
    assert f(ONE).item() in (0, 2)
    layers[0].eval()
    assert f(ONE).item() == 1
    optimizer = nn.optim.SGD([ONE], lr=1.0)
    g = nb.compile(lambda: 1 * optimizer.params[0])
    assert g().item() == 1
    optimizer.step([ONE])
    assert g().item() == 0


def test_a_new_custom_rule():
    identity = nb.custom_jvp(lambda x: x)
    f = nb.compile(nb.grad(identity))
    for slope in (1, 2):
        identity.defjvp(lambda xs, ts, slope=slope: (xs[0], slope * ts[0]))
        assert f(ONE).item() == slope


def test_a_count_of_traces_causes_none():
    count, counts, log = 0, [0], []

    @nb.compile
    def f(x):
        nonlocal count
        count += 1
        counts[0] += 1
        log.append(None)
        return x

    for n in (1, 2, 1, 2, 1):
        f(nb.ones(n))
    assert count == counts[0] == len(log) == 2


@pytest.mark.parametrize("kind", [nn.optim.SGD, nn.optim.AdamW, nn.optim.RMSProp])
def test_an_optimizers_learning_rate(kind):
    optimizer = kind([ONE], lr=0.5)
    step = nb.compile(lambda w, state: optimizer.update([w], [w], state)[0][0])
    assert step(ONE, optimizer.state).item() < 1
    optimizer.lr = 0.0
    assert step(ONE, optimizer.state).item() == 1


SOURCE = """
from nabla import nn

scale = 1.0

def helper(x):
    return x * scale

class Net(nn.Module):
    def forward(self, x):
        return helper(x)
"""


@pytest.fixture(params=["model.py", f"{sysconfig.get_path('purelib')}/theirs/model.py"])
def library(request):
    """A module of the user's, which may be installed."""
    module = types.ModuleType("theirs.model")
    module.__file__ = request.param
    exec(compile(SOURCE, request.param, "exec"), vars(module))
    return module


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "scale", 2.0),
        lambda m: setattr(m, "helper", lambda x: 2 * x),
        lambda m: setattr(m.helper, "__code__", (lambda x: 2 * x).__code__),
        lambda m: setattr(m.Net, "forward", lambda self, x: 2 * x),
    ],
)
def test_what_a_module_that_is_an_argument_uses(library, change):
    f, model = nb.compile(lambda model, x: model(x)), nn.Sequential(library.Net())
    assert [f(model, ONE).item(), f(model, ONE).item(), f.stats.misses] == [1, 1, 1]
    change(library)
    assert f(model, ONE).item() == 2


class Slotted:
    __slots__ = ("scale",)


def scaled_by(x, settings):
    return x * settings.scale


def under_another_name(settings):
    def f(x):
        alias = settings
        return x * alias.scale

    return f


class Holder(nn.Module):
    def __init__(self, settings):
        self.settings = settings

    def forward(self, x):
        return x * self.settings.scale


@pytest.mark.parametrize("kind", [Settings, Slotted, types.SimpleNamespace])
@pytest.mark.parametrize(
    "read",
    [
        lambda s: lambda x: scaled_by(x, s),
        lambda s: functools.partial(scaled_by, settings=s),
        lambda s: lambda x: x * sum(each.scale for each in [s]),
        lambda s: lambda x: x * getattr(s, "scale"),  # noqa: B009
        lambda s: lambda x: x * (lambda: s)().scale,
        lambda s: lambda x: nb.scan(lambda c, _: (c * s.scale, None), x, None, length=1)[0],
        lambda s: nn.Sequential(lambda x: x * s.scale),
        under_another_name,
        Holder,
    ],
)
def test_an_attribute_however_the_object_got_there(kind, read):
    s = kind()
    s.scale = 1.0
    f = nb.compile(read(s))
    assert [f(ONE).item() for s.scale in (1.0, 1.0, 2.0)] == [1, 1, 2] and f.stats.misses == 2


def test_a_closure_that_only_a_layer_calls():
    scale = 1.0
    f = nb.compile(lambda model, x: model(x))
    model = nn.Sequential(lambda x: x * scale)
    assert f(model, ONE).item() == 1
    scale = 2.0
    assert f(model, ONE).item() == 2


def test_a_global_is_not_mistaken_for_an_attribute_of_the_same_name():
    names = {"state": types.SimpleNamespace(params=2.0), "params": 0}
    f = nb.compile(eval("lambda x: x * state.params", names))
    assert [f(ONE).item() for names["params"] in range(3)] == [2] * 3 and f.stats.misses == 1


def test_what_dies_with_the_trace_is_neither_kept_nor_watched():
    made = []

    def f(x):
        temporary = Settings()
        temporary.parts = {"x": [x]}
        made.append(weakref.ref(temporary))
        return scaled_by(temporary.parts["x"][0], temporary)

    (compiled := nb.compile(f))(ONE)
    gc.collect()
    assert made[0]() is None
    assert not [b.name for b in compiled._entries[0].bindings if "parts" in b.name]


def test_a_profiler_goes_on_after_a_trace():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        nb.compile(lambda x: x + 1)(ONE)
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]
    assert sys.getprofile() is None


def make_reads():
    """Pairs of a function that gives 1, and a change after which it gives 2."""
    box = types.SimpleNamespace(w=1)
    boxes = [box, types.SimpleNamespace(w=0)]
    yield lambda: sum([b.w for b in boxes]), lambda: setattr(box, "w", 2)

    class Base(nn.Module):
        def forward(self):
            return 1

    class Derived(Base):
        def forward(self):
            return super().forward()

    derived = Derived()
    yield lambda: derived(), lambda: setattr(Base, "forward", lambda self: 2)

    class Own(nn.ReLU):
        pass

    own = Own()
    yield lambda: own(ONE), lambda: setattr(Own, "forward", lambda self, x: 2)
    empty = types.SimpleNamespace()
    yield lambda: getattr(empty, "w", 1), lambda: setattr(empty, "w", 2)
    options = {"w": 1}
    yield lambda: options.setdefault("b", 0) + options.get("w"), lambda: options.update(w=2)
    local = threading.local()
    local.w = 1
    yield lambda: local.w, lambda: setattr(local, "w", 2)
    mapping = collections.UserDict(w=1)
    yield lambda: mapping["w"], lambda: mapping.update(w=2)

    class Scaled:
        w = 1

    scaled = Scaled()
    yield lambda: scaled.__class__.w, lambda: setattr(Scaled, "w", 2)
    source = types.SimpleNamespace(w=1)
    cached = functools.cache(lambda: source.w)
    cached()
    yield lambda: cached(), lambda: (setattr(source, "w", 2), cached.cache_clear())
    value = 1

    def endless():
        while True:
            yield value

    def rebind():
        nonlocal value
        value = 2

    yield lambda: (open_one := endless(), next(open_one) * total(1))[1], rebind
    module = sys.modules["rebinding_settings"] = types.ModuleType("rebinding_settings")
    module.w = 1

    def imports():
        from rebinding_settings import w

        return w

    yield imports, lambda: setattr(module, "w", 2)
    default = lambda w=1: w
    yield lambda: default(), lambda: setattr(default, "__defaults__", (2,))


@pytest.mark.parametrize("number", range(12))
def test_a_roundabout_read_is_watched(number):
    read, change = list(make_reads())[number]
    f = nb.compile(lambda x: x * read())
    assert f(ONE).item() == 1
    change()
    assert f(ONE).item() == 2


def test_a_method_of_one_object_is_not_taken_for_a_counter_of_another():
    trainer = types.SimpleNamespace(step=0, schedule=types.SimpleNamespace(step=lambda x: x))
    f = nb.compile(lambda x: trainer.schedule.step(total(x) + len([trainer])))
    for trainer.step in range(3):  # noqa: B020
        f(ONE)
    assert f.stats.misses == 1


def test_tracing_undoes_no_write_of_another_thread():
    done = 0

    def work():
        nonlocal done
        for _ in range(100):
            done += 1
            time.sleep(1e-4)

    def f(x):
        thread.start()
        while thread.is_alive():
            (lambda: done)()
        return x

    thread = threading.Thread(target=work)
    nb.compile(f)(ONE)
    assert done == 100


def test_a_profiler_outside_goes_on_and_one_inside_is_reported():
    s = Settings()
    f = nb.compile(lambda x: scaled_by(x, s))
    assert [profile.Profile().runcall(f, ONE).item() for s.scale in (1.0, 2.0)] == [1, 2]
    with pytest.warns(nb.errors.NablaWarning, match="hid what it reads"):
        nb.compile(lambda x: sys.setprofile(None) or x)(ONE)


def test_a_change_just_after_the_trace_is_left_to_the_next_call(monkeypatch):
    s, module = Settings(), sys.modules["nabla.transforms.compile.function"]
    serve = module.serve_traced
    monkeypatch.setattr(module, "serve_traced", lambda *a: setattr(s, "scale", 2.0) or serve(*a))
    f = nb.compile(lambda x: x * s.scale)
    assert [f(ONE).item(), f(ONE).item()] == [1, 2]


def test_a_profilers_hook_is_left_alone():
    f = nb.compile(lambda x: x * (sys.getprofile() is profiler))
    sys.setprofile(profiler := lambda *event: None)
    try:
        assert f(ONE).item() == 1
    finally:
        sys.setprofile(None)


def run(setup, body):
    """The compiled function of x with this body, and its globals."""
    names = {"Box": types.SimpleNamespace, "__name__": "__main__", "nb": nb, "np": np}
    exec(f"import collections, functools\n{setup}\ndef f(x):\n {body}", names)
    return nb.compile(names["f"]), names


BIG, BOXES = "[1] * 5000", "[Box(w=1) for _ in range(1500)]"
DESCENDS = "def down(b, k): b = getattr(b, k); return b"
WRAPS = """
class Wrapper:
    inner = property(lambda self: b)
    def __getattr__(self, name): return getattr(self.inner, name)
c = Wrapper()"""
LOOKS = "def look(x, d): return x * d['w']"


@pytest.mark.parametrize(
    ("setup", "body", "unrelated", "change"),
    [
        ("G = 1", "return x * globals()['G']", "H = 0", "G = 2"),
        ("G, k = 1, 'G'", "return x * globals().get(k)", "H = 0", "G = 2"),
        ("G = 1", "return x * globals()['g'.upper()]", "", "G = 2"),
        ("G = 1", "return x * eval('G')", "H = 0", "G = 2"),
        ("A = np.ones(3)", "return x * A.max()", "A *= 1", "A[1] = 2"),
        ("A = np.ones((3, 4))[::-1, ::2].T", "return nb.max(x * A)", "", "A[1, 2] = 2"),
        ("B = np.eye(2); A = np.broadcast_to(B, (2, 2))", "return x * A[0, 0]", "", "B *= 2"),
        ("A = np.ones(2, nb.bfloat16)", "return nb.max(x * A)", "", "A[0] = 2"),
        ("A = np.array([1], object)", "return x * A[0]", "", "A[0] = 2"),
        ("A = np.array([1], 'm8[s]')", "return x * A.astype(int)[0]", "", "A[0] = 2"),
        ("A = np.array([0, 1])", "return (x * nb.arange(3))[A].sum()", "", "A[0] = 1"),
        ("A, G = np.ones(1), 1", "return x * G * len(A) * A.shape[0]", "A[0] = 5", "G = 2"),
        ("b = [Box(a={'k': np.ones(())})]", "return x * b[0].a['k']", "", "b[0].a['k'][()] = 2"),
        ("s = set()", "return x * (1 + ('w' in s))", "s.discard(0)", "s.add('w')"),
        ("q = collections.deque([1], 1)", "return x * q[-1]", "", "q.append(2)"),
        ("G, s = 1, set()", "s.add(1); return x * G", "s.clear()", "G = 2"),
        ("b, k = Box(w=1), 'w'", "return x * getattr(b, k)", "b.n = 0", "b.w = 2"),
        ("b, k = Box(), 'w'", "return x * getattr(b, k, 1)", "b.n = 0", "b.w = 2"),
        ("b, k = Box(), 'w'", "return x * (1 + hasattr(b, k))", "b.n = 0", "b.w = 0"),
        ("b = Box(w0=1)", "return x * getattr(b, f'w{0}')", "", "b.w0 = 2"),
        ("b = Box()", "return x * getattr(b, 'W'.lower(), 1)", "", "b.w = 2"),
        ("b = Box(u=1, v=0)", "return x * sum(getattr(b, k) for k in 'uv')", "", "b.v = 1"),
        ("b = Box(u=Box(v=1))", "return x * functools.reduce(getattr, 'uv', b)", "", "b.u.v = 2"),
        ("b = Box(w0=1, n=0)", "i = 0; return x * getattr(b, f'w{i:d}')", "b.n = 1", "b.w0 = 2"),
        ("b = Box(uw=1, n=0)", "k = 'u'; return x * getattr(b, k + 'w')", "b.n = 1", "b.uw = 2"),
        ("b = Box(w=1, n=0)", "c = b; return x * getattr(c, f'w{str()}')", "b.n = 1", "b.w = 2"),
        ("b = Box(w=1, n=0, k='w')", "return x * getattr(b, b.k)", "b.n = 1", "b.w = 2"),
        ("b, k = [Box(w=1, n=0)], 'w'", "return x * getattr(b[0], k)", "b[0].n = 1", "b[0].w = 2"),
        (
            "import numpy.ma; b = Box(k='sum', n=0)",
            "c = b; return x * getattr(np.ma, c.k)([-1, 2])",
            "b.n = 1",
            "b.k = 'max'",
        ),
        (
            "b = Box(u=Box(v=1))",
            "return x * getattr(getattr(b, f'u{str()}'), chr(118))",
            "",
            "b.u.v = 2",
        ),
        (
            "b, d = Box(w=1, n=0), {'n': 1}\ndef g(b, d): return (lambda: b.w)() * d['n']",
            "return x * g(b, d)",
            "b.n = 1",
            "b.w = 2",
        ),
        (f"b = Box(w=1)\n{DESCENDS}", "return x * down(b, 'W'.lower())", "", "b.w = 2"),
        (f"b = Box(w=1, n=0)\n{WRAPS}", "return x * c.w", "b.n = 1", "b.w = 2"),
        ("d = {'w*': 1, 'w0': 1}", "return x * d[f'w{0}']", "", "d['w0'] = 2"),
        ("d = {'w': 1}", "return x * d['w'] * isinstance(d, dict)", "d['n'] = 0", "d['w'] = 2"),
        ("A = np.ones((1, 2))", "return x * A.sum(0)[0]", "", "A.resize(2, 1, refcheck=False)"),
        ("A = np.array([0.5], object) * 2", "return x * A[0]", "", "A[0] = 0; A[0] = float('2')"),
        ("A = np.ma.ones(1)", "return x * A.filled(2)[0]", "", "A[0] = 2"),
        ("A = np.rec.array([(1,)], [('mask', int)])", "return x * A.mask[0]", "", "A.mask[0] = 2"),
        (
            f"d = {{'w': 1}}\n{LOOKS}\ng = functools.partial(look.__get__(1), d)",
            "return x * g()",
            "d['n'] = 0",
            "d['w'] = 2",
        ),
        ("class C: w = 1", "return x * getattr(C, 'W'.lower())", "", "C.w = 2"),
        ("d = {'w': 1}; get = d.get", "return x * get('w')", "", "d['w'] = 2"),
        ("d = {'w': 1}; v = d.values()", "return x * sum(v)", "", "d['w'] = 2"),
        ("d = {'w': 1}; m = type(vars(int))(d)", "return x * m['w']", "", "d['w'] = 2"),
        ("d = {'w': 1}; m = type(vars(int))(d)", "return x * m.get('w')", "", "d['w'] = 2"),
        ("g = functools.partial(lambda k: k, k=1)", "return x * g()", "", "g.keywords['k'] = 2"),
        ("A = np.ones(()); g = functools.partial(nb.mul, A)", "return g(x)", "", "A += 1"),
        (
            "ws = [nb.ones((), requires_grad=True), nb.ones(())]",
            "return x * sum([w for w in ws if w.requires_grad])",
            "",
            "ws[1].requires_grad = True",
        ),
        ("d = {'w': 1}", "return x * eval('w', d)", "", "d['w'] = 2"),
        ("b, k = Box(w=1), 'w'", "return x * vars(b)[k]", "b.n = 0", "b.w = 2"),
        ("b = Box(w=1)", "return x * sum(b.__dict__.values())", "", "b.w = 2"),
        ("G = 0", "global G; G += 1; return x * G", "", "G = 1.0"),
        ("G = 1", "global G; y = x * G; G = 5; return y", "G = 5", "G = 2"),
        ("b = Box(w=0.5)", "b.w = 2 * b.w; return x * b.w", "b.n = 0", "b.w = 1"),
        ("q = [1]", "return x * q.pop()", "", "q.append(2)"),
        ("d = {'n': 0}", "d['n'] += 1; return x * len([*d])", "", "d['m'] = 0"),
        ("G, n = 1, 0", "global n; n += 1; return x * G", "n = 0", "G = 2"),
        ("b = Box(w=1, n=0)", "b.n += 1; return x * (lambda: b)().w", "b.n = 0", "b.w = 2"),
        ("d = {'w': 1, 'n': 0}", "d['n'] += 1; return x * d['w']", "d['n'] = 0", "d['w'] = 2"),
        ("G, log = 1, []; add = log.append", "add(1); return x * G", "add(2)", "G = 2"),
        ("G, log = 1, []", "log.append(1); return x * G", "log.clear()", "G = 2"),
        (f"a = {BIG}", "return x * max(a)", "a[7] = int('1')", "a[4000] = 2"),
        (f"a = {BIG}", "return x * (sum(a) - 4999)", "", "a.append(1)"),
        (f"a = {BIG}", "return x * (len(a) - 4999)", "a[0] = 5", "a.append(1)"),
        (f"a = {BIG}", "return x * a[-1]", "a[0] = 5", "a.append(2)"),
        ("a = [0, 0, 0]", "return x * (1 + (1 in a))", "", "a[2] = 1"),
        (f"a = {BOXES}", "return x * max([b.w for b in a])", "a[5].n = 0", "a[-1].w = 2"),
        (f"a, i = (*{BOXES},), 3", "return x * a[i].w", "a[4].w = 5", "a[3].w = 2"),
        ("a = [Box(w=1), Box(w=0)]", "return x * sum(1 for b in a if b.w)", "", "a[1].w = 1"),
        ("d = {'w': 1}", "return x * d.get('w', 0)", "d['n'] = 0", "d['w'] = 2"),
        ("d = {}", "return x * (1 + ('w' in d))", "d['n'] = 0", "d['w'] = 0"),
        ("d = {'w': 1}", "return x * (0 if d is None else d['w'])", "d['n'] = 0", "d['w'] = 2"),
        ("d, k = {'w': 1, 'v': 2}, 'w'", "return x * d[k]", "d['n'] = 0", "k = 'v'"),
        ("d = {'w': 1, 'v': 0}", "k = 'w'; y = d[k]; k = 'v'; return x * y", "", "d['w'] = 2"),
        ("d = {'w': 1, 'v': 0}", "return x * d['w' if d else 'v']", "", "d['w'] = 2"),
        (f"d = {{'w': 1}}\n{LOOKS}", "return look(1 * x, d=d)", "d['n'] = 0", "d['w'] = 2"),
        (
            f"d, c = {{'w': 0, 1: 1}}, 1\n{LOOKS}",
            "return x * (max if c else look)(d, key=d.get)",
            "",
            "d[2] = 3",
        ),
    ],
)
def test_a_change_is_noticed_and_an_unrelated_one_is_not(setup, body, unrelated, change):
    f, names = run(setup, body)
    assert f(ONE).item() == 1
    exec(unrelated, names)
    assert (f(ONE).item(), f.stats.misses) == (1, 1)
    exec(change, names)
    assert f(ONE).item() == 2


FIELDS = """
import copy, dataclasses as dc
@dc.dataclass{}
class C:
    w: int = 1
    v: int = 0
"""


@pytest.mark.parametrize("register", ["", "nb.tree_util.register_dataclass"])
@pytest.mark.parametrize("options", ["", "(slots=True)"])
@pytest.mark.parametrize(
    "body",
    [
        "return look(x, copy.copy(c))",
        "return look(x, copy.deepcopy([c])[0])",
        "return look(x, dc.replace(c, v=1))",
        "return x * sum(dc.astuple(c))",
        "return x * sum(nb.tree_leaves(c))",
        "match c:\n  case C(w=found): return x * found",
        "match c:\n  case C(found): return x * found",
    ],
)
def test_a_field_that_python_or_a_pytree_reads(register, options, body):
    setup = f"c = {register}(C)()\ndef look(x, c): return x * c.w"
    f, names = run(FIELDS.format(options) + setup, body)
    assert (f(ONE).item(), f(ONE).item(), f.stats.misses) == (1, 1, 1)
    names["c"].w = 2
    assert f(ONE).item() == 2


@pytest.mark.parametrize("change", ["c.w[0][()] = 2", "c.w.append(1)"])
def test_what_the_field_of_a_flattened_dataclass_holds(change):
    setup = FIELDS.format("") + "c = C([np.ones(())])"
    f, names = run(setup, "return x * sum(nb.tree_leaves(c))")
    assert f(ONE).item() == 1
    exec(change, names)
    assert f(ONE).item() == 2


def test_asking_which_fields_there_are_reads_none():
    f, names = run(FIELDS.format("") + "c = C()", "return x * len(dc.fields(c))")
    assert [f(ONE).item() for names["c"].v in range(3)] == [2] * 3 and f.stats.misses == 1


def test_an_array_that_the_function_is_done_with_is_freed_at_once():
    setup = "import weakref\ndef step(u): return u.T + 1"
    body = "u = step(np.ones(1)); old = weakref.ref(u); u = step(step(u)); return x * (not old())"
    assert run(setup, body)[0](ONE).item() == 1


@pytest.mark.parametrize("change", ["g.__kwdefaults__['k'] = 2", "g.__kwdefaults__ = {'k': 2}"])
def test_the_default_of_a_keyword(change):
    f, names = run("def g(x, *, k=1): return x * k", "return g(x)")
    g = nb.compile(names["g"])
    assert f(ONE).item() == g(ONE).item() == 1
    exec(change, names)
    assert f(ONE).item() == g(ONE).item() == 2


def test_an_array_that_is_too_large_to_compare_is_reported():
    setup = "A = np.ones(3 << 20)"
    with pytest.warns(nb.errors.NablaWarning, match="would not notice a write to A,"):
        assert run(setup, "return x * A[7]")[0](ONE).item() == 1
    assert run(f"{setup}; A.flags.writeable = False", "return x * A[7]")[0](ONE).item() == 1
    assert run("", f"{setup}; return x * A[7]")[0](ONE).item() == 1


@pytest.mark.peers
@pytest.mark.parametrize(
    ("read", "change"),
    [("w", "w.data *= 3"), ("w", "w.data = 3 * w.data"), ("w.grad", "(2 * w).sum().backward()")],
)
def test_a_write_to_a_tensor_of_pytorchs(read, change):
    pytest.importorskip("torch")
    setup = "import torch; w = torch.ones(2, requires_grad=True); w.sum().backward()"
    f, names = run(setup, f"return nb.sum(x * {read})")
    assert (f(ONE).item(), f(ONE).item(), f.stats.misses) == (2, 2, 1)
    exec(change, names)
    assert f(ONE).item() == 6


@pytest.mark.peers
def test_a_tensor_that_cannot_be_compared_is_reported():
    w = pytest.importorskip("torch").eye(2).to_sparse()
    with pytest.warns(nb.errors.NablaWarning, match="would not notice a write to w,"):
        assert nb.compile(lambda x: nb.sum(x * w.to_dense()))(ONE).item() == 2


@pytest.mark.peers
@pytest.mark.parametrize("change", ["df.loc[0, 'a'] = 5", "df['a'] = 3 * df['a']"])
def test_a_write_to_a_data_frame(change):
    pytest.importorskip("pandas")
    setup = "import pandas; df = pandas.DataFrame({'a': [1.0, 1.0], 'b': ['u', 'v']})"
    f, names = run(setup, "return nb.sum(x * df['a'].to_numpy())")
    assert (f(ONE).item(), f(ONE).item(), f.stats.misses) == (2, 2, 1)
    exec(change, names)
    assert f(ONE).item() == 6


@pytest.mark.parametrize(
    "method",
    [
        lambda m: m.forward,
        lambda m: nb.vmap(m.forward),
        lambda m: functools.partial(m.forward),
        lambda m: lambda x, apply=m.apply: apply(x)[0],
    ],
)
def test_a_method_of_a_built_in_layer(method):
    x, linear, dropout = nb.ones((4, 2)), nn.Linear(2, 2), nn.Dropout(0.5)
    f, g = nb.compile(method(linear)), nb.compile(method(dropout))
    f(x), f(x), g(x), g(x)
    assert (f.stats.misses, g.stats.misses) == (1, 1)
    linear.weight, linear.bias = nb.ones((2, 2)), nb.ones((2,))
    dropout.eval()
    assert (f(x) == 3).all()
    assert (g(x) == 1).all()


def test_traces_that_assign_one_variable_do_not_spoil_each_other():
    f, names = run("b = Box(last=0)", "b.last = 2 * x; return b.last")
    g = nb.compile(names["f"])
    for n in (1, 2, 1, 2):
        assert f(nb.ones(n))[0].item() == g(nb.ones(n))[0].item() == 2
    assert f.stats.misses == g.stats.misses == 2


def test_a_function_that_runs_eagerly_is_not_traced_again_for_its_own_change():
    f, names = run("n = 0", "global n; n = n + 1; return x if x > 0 else -x")
    with pytest.warns(nb.errors.NablaWarning, match="runs eagerly"):
        assert [f(ONE).item() for _ in range(3)] == [1, 1, 1] and names["n"] == 4


def test_a_check_that_takes_milliseconds_is_reported():
    with pytest.warns(nb.errors.NablaWarning, match="300,0.. values on each call.*item of a"):
        run("a = [1] * 300_000", "return x * max(a)")[0](ONE)
    f, _ = run("a = (1,) * 300_000", "return x * max(a)")
    assert f(ONE).item() == 1


def test_a_callback_of_the_garbage_collector_is_no_part_of_the_function():
    clock = Settings()
    clock.scale = 0.0

    def tick(phase, info):
        clock.scale = clock.scale + 1

    f = nb.compile(lambda x: x + 0 * gc.collect(0))
    gc.callbacks.append(tick)
    try:
        for _ in range(3):
            f(ONE), gc.collect(0)
    finally:
        gc.callbacks.remove(tick)
    assert f.stats.misses == 1


def guarded_division(x, n):
    try:
        return x * (1 / n)
    except ZeroDivisionError:
        return x * 0


def bare_except(x, n):
    try:
        return x * int(n)
    except:  # noqa: E722
        return x * 0


@pytest.mark.parametrize("numbers", [(0, 4, 0), (4, 0, 2)])
@pytest.mark.parametrize(
    "f",
    [
        guarded_division,
        bare_except,
        lambda x, n: x * ((n > 0) is True),
        lambda x, n: x * ((n > 0) is not (n > 2)),
        lambda x, n: x * (type(n) is int),
        lambda x, n: (lambda d: x * (type(d["n"]) is int))({"n": n}),
    ],
)
def test_a_stand_in_leads_where_the_number_would(f, numbers):
    compiled = nb.compile(f)
    assert [compiled(ONE, n).item() for n in numbers] == [f(ONE, n).item() for n in numbers]


def test_a_handler_does_not_hide_that_a_value_was_needed():
    def hides(x):
        try:
            return x * float(x)
        except TypeError:
            return x

    def means_it(x):
        try:
            return x * float(x)
        except nb.errors.ConcretizationError:
            return x

    with pytest.warns(nb.errors.NablaWarning, match="runs eagerly"):
        assert nb.compile(hides)(3 * ONE).item() == 9
    assert nb.compile(means_it, fullgraph=True)(3 * ONE).item() == 3
