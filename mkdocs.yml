site_name: jaxmal
site_description: The dynamics of multi-agent learning, in JAX.
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - tutorial.md
  - questions.md
  - gallery.md
  - Manual: [games.md, many_players.md, models.md, running.md, evaluation.md, analysis.md, chance.md, sweeps.md, rules.md]
  - Background: [papers.md, migrating.md, performance.md]
  - Reference: [api.md, reference/jaxmal.md, reference/games.md, reference/rules.md, reference/plot.md]
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3/es5/tex-chtml.js
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # Arguments that mean the same everywhere are not repeated, and types are in the signatures.
            docstring_options: {warnings: false}
            filters: ["!^_"]
            merge_init_into_class: true
            show_if_no_docstring: false
            show_signature_annotations: true
            show_source: false
