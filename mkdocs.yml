site_name: mfjax
theme: readthedocs
strict: true
validation:
  anchors: warn
nav:
  - index.md
  - models.md
  - images.md
  - networks.md
  - inference.md
  - choosing.md
  - exact.md
  - derivatives.md
  - orders.md
  - learning.md
  - contacts.md
  - files.md
  - plots.md
  - devices.md
  - benchmarks.md
  - equivalents.md
  - architecture.md
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: {warnings: false}
