site_name: zoo
site_description: A Mixture-of-Experts model zoo in JAX and Equinox
use_directory_urls: false
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: material
  font: false
extra_css: [site/style.css]
hooks: [docs/site/hooks.py]
exclude_docs: |
  *.py
  __pycache__
markdown_extensions:
  - admonition
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            show_signature_annotations: true
            separate_signature: true
nav:
  - Home: index.md
  - Choosing a backend: backends.md
  - Manual:
      - Training: training.md
      - Your own data: data.md
      - The router report: report.md
      - Pretrained models: pretrained.md
      - Generating and evaluating: generate.md
      - Many devices: scaling.md
      - GPUs and TPUs: gpu.md
      - In your own model: library.md
  - Extending:
      - Add a backend: add-a-backend.md
      - Add a family: add-a-family.md
  - Reference:
      - Speed: speed.md
      - Settings: settings.md
      - Python API: api.md
      - Formats and limits: formats.md
