site_name: Traxel
site_description: Trax's trainers, rebuilt for today's JAX.
strict: true
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The site asks no other host for anything.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [style.css]
hooks: [scripts/manual/hooks.py]

plugins:
  - search:
      separator: '[\s\-,:;!?=\[\]()"`/]+|\.(?!\d)' # So that punctuation beside a word does not hide it.
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts.manual.docstrings]
            filters: []
            line_length: 100
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_docstring_modules: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-run.md
      - tutorials/own-environment.md
      - tutorials/world-model.md
      - tutorials/own-data.md
      - tutorials/translation.md
      - tutorials/fine-tuning.md
      - tutorials/own-algorithm.md
  - How-to guides:
      - Every run:
          - how-to/configs.md
          - how-to/resuming.md
          - how-to/schedules.md
          - how-to/callbacks.md
          - how-to/troubleshooting.md
      - Reinforcement learning:
          - how-to/algorithms.md
          - how-to/environments.md
          - how-to/action-masks.md
          - how-to/curricula.md
          - how-to/networks.md
          - how-to/replay.md
          - how-to/hindsight.md
          - how-to/offline.md
      - Supervised learning:
          - how-to/supervised.md
          - how-to/data.md
          - how-to/models.md
          - how-to/sequences.md
          - how-to/pretrained.md
      - World models:
          - how-to/world-models.md
          - how-to/imagination.md
      - Results:
          - how-to/using.md
          - how-to/comparing.md
          - how-to/export.md
          - how-to/tensorboard.md
          - how-to/trackers.md
          - how-to/jaxboard.md
          - how-to/sharing.md
      - Scale:
          - how-to/sweeps.md
          - how-to/tuning.md
          - how-to/scaling.md
      - Extend:
          - how-to/extending.md
          - how-to/new-algorithm.md
      - Other libraries:
          - how-to/sb3.md
          - how-to/trax.md
  - Explanations:
      - explanations/concepts.md
      - explanations/exact-resume.md
      - explanations/world-model-types.md
      - explanations/benchmarks.md
      - explanations/architecture.md
      - Algorithms:
          - explanations/ppo.md
          - explanations/dqn.md
          - explanations/sac.md
          - explanations/td3.md
          - explanations/iql.md
          - explanations/awr.md
          - explanations/cloning.md
          - explanations/mbpo.md
          - explanations/simple.md
  - Reference:
      - Overview: reference/index.md
      - reference/commands.md
      - reference/gin.md
      - reference/environments.md
      - reference/datasets.md
      - reference/tags.md
      - reference/run-folder.md
      - CHANGELOG.md
      - Python:
          - reference/traxel.md
          - reference/rl.md
          - reference/supervised.md
          - reference/world_model.md
          - reference/models.md
          - reference/trainer.md
          - reference/jaxboard.md
          - reference/extend.md

not_in_nav: examples/
