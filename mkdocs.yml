site_name: mfjax
theme: readthedocs
strict: true
validation:
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - theory.md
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
            members_order: source
            # A method's arguments are its annotated attributes, which tests/test_docs.py checks.
            docstring_options: {warn_unknown_params: false, returns_multiple_items: false, returns_named_value: false}
