"""MkDocs hooks that make the pages which are not written by hand."""

import importlib
import inspect
import json
import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

import nabla

ROOT = Path(__file__).parent.parent
log = logging.getLogger("mkdocs.hooks")  # a warning fails a strict build
# A function that several of these export is described in the first, and linked from the others.
MODULES = """
nabla.numpy nabla.linalg nabla.random nabla nabla.nn nabla.nn.functional nabla.nn.optim
nabla.nn.initializers nabla.lax nabla.numpy.fft
nabla.nn.finetune nabla.debug nabla.testing nabla.errors nabla.config nabla.parallel
nabla.transforms nabla.tree_util nabla.tree nabla.flatten_util
nabla.scipy.fft nabla.scipy.integrate nabla.scipy.interpolate nabla.scipy.linalg nabla.scipy.ndimage
nabla.scipy.optimize nabla.scipy.signal nabla.scipy.sparse.linalg nabla.scipy.special
nabla.scipy.stats nabla.scipy.sparse nabla.scipy nabla.experimental.ode nabla.experimental
nabla.optax nabla.optax.contrib nabla.optax.tree nabla.optax.tree_utils
""".split()


def fenced(code, language="python"):
    return f"````{language}\n{code.rstrip()}\n````"


def shown(output):
    """A plot, or else the text: the views in HTML are made for a notebook's styles."""
    data = output.get("data", {})
    if "image/png" in data:
        return f"![A plot](data:image/png;base64,{data['image/png'].strip()})"
    return fenced("".join(output.get("text") or data["text/plain"]), "text")


def notebook_page(path):
    parts = []
    for cell in json.loads(path.read_bytes())["cells"]:
        source = "".join(cell["source"])
        parts.append(fenced(source) if cell["cell_type"] == "code" else source)
        parts += map(shown, cell.get("outputs", ()))
    return "\n\n".join(parts)


def example_page(path):
    return f"# {path.name}\n\n{fenced(path.read_text(encoding='utf-8'))}"


def signature(value):
    """Its parameters, without `self` and the annotations, which are mostly `ArrayLike`."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # a property, or an exception
        return ""
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(bare)))


def members(cls):
    """Its public methods and properties, but for those that a public base class describes."""
    for name, value in inspect.getmembers(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), object)
        own = owner is cls or (cls is nabla.Tensor and owner is not object)
        if name[0] != "_" and own and (inspect.isroutine(value) or isinstance(value, property)):
            is_override = not value.__doc__ and any(hasattr(b, name) for b in owner.__bases__)
            if name == "forward" or not is_override:
                yield name, value


def entry(path, value):
    name = path.rpartition(".")[2]
    if not inspect.getdoc(value):
        log.warning("%s has no docstring", path)
    # A module's own signature is that of `__new__`, which takes anything.
    is_module = inspect.isclass(value) and issubclass(value, nabla.nn.Module)
    call = name + signature(value.__init__ if is_module else value)
    parts = [f"## {name} {{#{path}}}", f"**`{call}`**", inspect.getdoc(value) or ""]
    for member, item in members(value) if inspect.isclass(value) else ():
        if not inspect.getdoc(item):
            log.warning("%s.%s has no docstring", path, member)
        text = (inspect.getdoc(item) or "").replace("\n", "\n    ")
        parts.append(f"`{name}.{member}{signature(item)}`\n:   {text}")
    return "\n\n".join(parts)


def reference_pages():
    modules = [importlib.import_module(name) for name in MODULES]
    exported = [(m.__name__, name, getattr(m, name)) for m in modules for name in m.__all__]
    homes = {}  # where each object is described, by its id; its own name goes before an alias
    for module, name, value in sorted(exported, key=lambda e: getattr(e[2], "__name__", 0) != e[1]):
        if hasattr(value, "__qualname__") and value.__module__.startswith("nabla"):
            homes.setdefault(id(value), f"{module}.md#{module}.{name}")
    modules.sort(key=lambda module: module.__name__)
    return {f"api/{module.__name__}.md": reference_page(module, homes) for module in modules}


def reference_page(module, homes):
    entries, others = [], []
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if homes.get(id(value), "").endswith(f"#{path}"):
            entries.append(entry(path, value))
        elif id(value) in homes:
            others.append(f"[`{name}`]({homes[id(value)]})")
        elif inspect.ismodule(value):
            others.append(f"[`{name}`]({value.__name__}.md)")
        else:
            others.append(f"`{name}`")
    parts = [f"# {module.__name__}", inspect.getdoc(module), *entries]
    if others:
        parts += ["## Constants, aliases and shared names", ", ".join(others)]
    return "\n\n".join(parts)


def generated():
    """For each section, the text of each page by its path."""
    notebooks, examples = sorted(ROOT.glob("notebooks/*.ipynb")), sorted(ROOT.glob("examples/*.py"))
    return {
        "Notebooks": {f"notebooks/{p.name}.md": notebook_page(p) for p in notebooks},
        "Examples": {f"examples/{p.name}.md": example_page(p) for p in examples},
        "API reference": reference_pages(),
    }


def on_files(files, config):
    for section, pages in generated().items():
        config.nav.append({section: list(pages)})
        for path, text in pages.items():
            files.append(File.generated(config, path, content=text))
    return files


def on_page_markdown(markdown, files, **_):
    """A link that leaves docs/ goes to a page made above, or else becomes its text alone."""

    def relink(match):
        page = f"{match[2]}.md"
        if not (ROOT / match[2]).exists():
            return match[0]  # which MkDocs reports
        return f"[{match[1]}]({page})" if files.get_file_from_path(page) else match[1]

    return re.sub(r"\[([^][]+)\]\(\.\./([^)]+)\)", relink, markdown)
