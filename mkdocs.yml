site_name: vocabx-hf
site_description: Learn a vocabulary from your task's data and swap it into a model while TRL fine-tunes it.
site_dir: out/site
use_directory_urls: false
exclude_docs: /tools/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

# The hooks add the pages outside docs/. README.md is the site's index.md.
hooks: [docs/tools/hooks.py]

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - troubleshooting.md
  - Guides:
      - data.md
      - trl.md
      - own-answers.md
      - options.md
      - evaluating.md
      - serving.md
      - gguf.md
      - publishing.md
      - privacy.md
  - Reference:
      - reference.md
      - report.md
      - format.md
      - methods.md
      - benchmarks.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
not_in_nav: |
  /benchmarks/
  /model_cards/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 100
            extensions: ["docs/tools/hooks.py:ReadableDocstrings"]
