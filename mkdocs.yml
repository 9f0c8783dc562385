site_name: Nabla
site_description: JAX-style function transforms for Python, compiled with MAX
use_directory_urls: false  # so that site/index.html works without a server
hooks: [docs/pages.py]
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - attr_list
  - def_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

# docs/pages.py adds the notebooks, the examples and the API reference.
nav:
  - Tour: index.md
  - Coming from:
      - JAX: from-jax.md
      - PyTorch: from-torch.md
      - nabla-ml: nabla-ml.md
  - Guide:
      - arrays.md
      - random.md
      - linalg.md
      - control-flow.md
      - training.md
      - layers.md
      - optimizers.md
      - saving.md
      - per-example.md
      - hessians.md
      - kernels.md
      - debugging.md
  - Running:
      - compiling.md
      - devices.md
      - distributed.md
      - performance.md
  - Inside:
      - architecture.md
      - max.md
