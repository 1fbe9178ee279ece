site_name: Recall
site_dir: build/site
strict: true
use_directory_urls: false  # so that the built site opens from the disk
exclude_docs: |
  *.py
  *.pyc
hooks: [docs/api_hook.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_style: sphinx
            docstring_options: {warn_unknown_params: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/own_env.md
      - how-to/pixels.md
      - how-to/slots.md
      - how-to/train.md
      - how-to/logs.md
      - how-to/diagnose.md
      - how-to/play.md
      - how-to/checkpoints.md
      - how-to/export.md
      - how-to/workers.md
      - how-to/sweeps.md
      - how-to/tools.md
      - how-to/rewards.md
      - how-to/sb3.md
      - how-to/imitation.md
      - how-to/self_play.md
      - how-to/teams.md
      - how-to/curricula.md
      - how-to/episodes.md
      - how-to/godot.md
      - how-to/unity.md
      - how-to/tensorflow.md
      - how-to/from_sb3_contrib.md
      - how-to/from_ml_agents.md
  - Concepts:
      - concepts/memory.md
      - concepts/defaults.md
      - concepts/ppo.md
      - concepts/sac.md
      - concepts/predictive.md
      - concepts/architecture.md
  - Reference:
      - reference/api.md
      - reference/command_line.md
      - reference/configs.md
      - reference/runs.md
      - reference/tasks.md
      - reference/self_play.md
      - reference/demonstrations.md
      - reference/godot.md
      - reference/exports.md
      - reference/formats.md
  - Results:
      - results/few_steps.md
      - results/speed.md
      - results/workers.md
      - results/long_memory.md
      - results/default.md
      - results/slots.md
      - results/pixels.md
      - results/learning.md
      - results/diagnosis.md
      - results/godot.md
      - results/signals.md
      - results/storage.md
  - development.md
