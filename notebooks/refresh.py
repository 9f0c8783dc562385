"""Runs the notebooks and stores their outputs: `./run notebooks`, or `./run notebooks PATH ...`."""

import base64
import io
import os
import re
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from PIL import Image

# IPython names a cell's code after a temporary file, and a Program's graph shows that name.
CELL_FILE = re.compile(r"(?:/[\w./-]*/ipykernel_\d+/)?\b\d{5,}\.py\b")


def shrunk(png):
    """With 256 colours, in a third of the bytes."""
    image, file = Image.open(io.BytesIO(base64.b64decode(png))), io.BytesIO()
    image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def executed(path):
    """The notebook with new outputs, less what would differ from one run to the next."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        environment = {k: v for k, v in os.environ.items() if k != "MPLBACKEND"}
        options = {"timeout": 300, "record_timing": False, "coalesce_streams": True}
        client = nbclient.NotebookClient(notebook, **options)
        client.execute(cwd=folder, env=environment | {"IPYTHONDIR": folder})
    notebook.metadata.language_info = {"name": "python"}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # Once a progress bar has wiped itself out, blanks are all that is left of it.
        cell.outputs = [x for x in cell.outputs if x.output_type != "stream" or x.text.strip()]
        for data in (output.get("data", {}) for output in cell.outputs):
            for kind, content in data.items():
                data[kind] = (
                    shrunk(content) if kind == "image/png" else CELL_FILE.sub("cell", content)
                )
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        nbformat.write(executed(path), path)
        print(f"{path}: {os.path.getsize(path) // 1000} kB")
