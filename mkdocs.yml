# `make docs` builds the manual and the API reference into site/.
site_name: trainstate
strict: true
use_directory_urls: false  # So that site/index.html works without a server.
hooks: [docs/hooks.py]  # Adds the README, the reference and the navigation.
exclude_docs: |
  hooks.py
  __pycache__/
extra_css: [highlight.css]
watch: [README.md, trainstate]

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the network.
  navigation_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      # Anchors as GitHub spells them, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            extensions:
              - griffe_sphinx  # Reads `#:` comments on constants.
              - griffe_inherited_docstrings
            filters: ['!^_', '^__call__$']
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
