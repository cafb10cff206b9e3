site_name: tfbridge
site_dir: build/site
strict: true
use_directory_urls: false # so that the site also opens as plain files
exclude_docs: "*.py"
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false # which would be fetched from the web
extra_css: [site.css]
markdown_extensions:
  - pymdownx.highlight: { default_lang: python, noclasses: true }
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - promises.md
      - compared.md
  - Guides:
      - images.md
      - language-models.md
      - robots.md
      - video.md
      - speech.md
      - scientific.md
      - tabular.md
      - predictions.md
      - clusters.md
      - porting.md
      - slow.md
  - Reference:
      - api.md
      - sources.md
      - choosing.md
      - order.md
      - ops.md
      - resuming.md
      - devices.md
      - remote.md
      - tfds.md
      - queues.md
      - cli.md
      - errors.md
  - The project:
      - benchmarks.md
      - architecture.md
      - development.md
      - changelog.md
