site_name: attnlab
site_dir: build/site

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - training.md
  - data.md
  - using.md
  - converting.md
  - inside.md
  - studies.md
  - plugins.md
  - models.md
  - clusters.md
  - results.md
  - settings.md
  - api.md
  - internals.md
