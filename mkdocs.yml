site_name: eigenfit
site_description: Linear regression and PCA for NumPy, JAX, CuPy and PyTorch
strict: true
use_directory_urls: false
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
exclude_docs: site/
hooks: [docs/site/pages.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/site/docstrings.py]
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }
            heading_level: 1
            inherited_members: true
            members_order: alphabetical
            show_overloads: false
            filters: ["!^_"]
            separate_signature: true
            line_length: 76
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_attribute_values: false

# The hook adds the last two pages, and a reference page for each public name.
nav:
  - Start: index.md
  - choosing.md
  - scope.md
  - Tutorials:
      - tutorial-penguins.md
      - tutorial-spellman.md
      - tutorial-gasoline.md
      - tutorial-embeddings.md
  - Guides:
      - api.md
      - models.md
      - calibration.md
      - genes.md
      - large-data.md
      - backends.md
      - gradients.md
      - jax.md
      - gpus.md
      - migrating.md
      - accuracy.md
      - performance.md
  - Inside:
      - methods.md
      - architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
