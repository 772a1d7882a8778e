site_name: Groupwise
site_description: Train language models with GRPO.
use_directory_urls: false  # So that site/index.html opens from disk.
hooks: [scripts/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that Git hosts make, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - start/install.md
      - start/tutorial.md
      - start/grpo.md
      - start/when.md
      - Notebook: start/notebook.md
  - Guides:
      - guides/classification.md
      - guides/extraction.md
      - guides/sql.md
      - guides/code.md
      - guides/maths.md
      - guides/rubric.md
      - guides/images.md
      - guides/tools.md
      - guides/agent.md
      - guides/second-round.md
  - Reference:
      - commands.md
      - options.md
      - api.md
      - python.md
      - Data:
          - data.md
          - conversations.md
          - images.md
      - Rewards:
          - rewards.md
          - answers.md
          - code.md
          - tasks.md
          - sandbox.md
      - Training:
          - tuning.md
          - algorithms.md
          - warm-up.md
          - response-format.md
          - agents.md
          - your-agent.md
          - models.md
      - Results:
          - runs.md
          - run-folder.md
          - verdict.md
          - diagnoses.md
          - evaluation.md
          - serve.md
          - export.md
      - Hardware:
          - support.md
          - gpu.md
          - mac.md
          - jax.md
          - scaling.md
          - vllm.md
      - migrating.md
  - Benchmarks:
      - benchmarks/speed.md
      - benchmarks/memory.md
      - benchmarks/learning.md
      - benchmarks/graders.md
  - Project:
      - troubleshooting.md
      - architecture.md
      - security.md
      - contributing.md
      - changelog.md
