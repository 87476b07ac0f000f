# The manual as a site. Build it with scripts/docs. The pages must also read well on GitHub, so they use
# only Markdown that both know.
site_name: sandlot
site_description: A disposable computer for an AI agent.
strict: true
# So that site/index.html also opens from disk, though search needs a server.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Web fonts would be the site's only request to another host.
  font: false
  icon:
    logo: material/cube-outline
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow

extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages, integrations]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [griffe_inherited_docstrings]
            filters: ["!^_", "!^test_", "!^model_config$"]
            inherited_members: true
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Getting started:
      - getting-started.md
      - choosing.md
      - glossary.md
  - Task guides:
      - Work in a box:
          - computer.md
          - transfer.md
          - commits.md
          - network.md
          - allow.md
          - presets.md
          - certificates.md
          - users.md
          - packages.md
          - images.md
          - dockerfiles.md
          - compose.md
          - python.md
          - variables.md
          - ports.md
          - environments.md
          - snapshots.md
          - exporting.md
          - rollouts.md
          - merging.md
          - kept.md
          - processes.md
          - audit.md
      - Connect an agent:
          - claude-code.md
          - deepagents.md
          - claude.md
          - claude-background.md
          - claude-clouds.md
          - langchain.md
          - pydantic-ai.md
          - openai-agents.md
          - anthropic.md
          - inspect.md
          - harbor.md
          - mcp.md
          - mcp-access.md
          - mcp-results.md
          - notebooks.md
          - testing.md
      - Run boxes elsewhere:
          - docker.md
          - vm.md
          - kubernetes.md
          - hosted.md
          - daytona.md
          - e2b.md
          - modal.md
          - simulated.md
          - moving.md
          - writing-a-provider.md
      - troubleshooting.md
  - Reference:
      - api.md
      - cli.md
      - config.md
      - transfer-reference.md
      - providers.md
      - security.md
      - performance.md
      - architecture.md
      - stored.md
      - development.md
      - API reference:
          - reference.md
          - reference-async.md
          - reference-results.md
          - reference-errors.md
          - reference-config.md
          - reference-tools.md
          - reference-providers.md
          - reference-integrations.md
          - reference-testing.md
