site_name: sparse_optax
theme:
  name: readthedocs
  highlightjs: true
  titles_only: false
use_directory_urls: false

nav:
  - index.md
  - install.md
  - training.md
  - recipes.md
  - optimizers.md
  - keys.md
  - rows.md
  - precision.md
  - checkpoints.md
  - sharding.md
  - serving.md
  - Steps by hand:
      - by_hand.md
      - gradients.md
      - pipelines.md
      - exact.md
      - lazy.md
  - performance.md
  - migrating.md
  - errors.md
  - api.md
  - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
