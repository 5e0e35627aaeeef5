site_name: anybatch
site_description: Batch samples of any shape in PyTorch, Paddle, TensorFlow and JAX.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            heading_level: 3
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warnings: false}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Get started: index.md
  - Batching:
      - collating.md
      - layouts.md
      - planning.md
      - samples.md
      - doctor.md
      - run.md
  - Loaders:
      - loader.md
      - paddle.md
      - tensorflow.md
      - jax.md
  - Results that padding does not change:
      - exact.md
      - exact-torch.md
      - exact-paddle.md
      - exact-tensorflow.md
      - exact-jax.md
      - predict.md
  - Training:
      - distributed.md
      - trainers.md
      - memory.md
      - geometry.md
  - Recipes:
      - recipes/coco-detection.md
      - recipes/video.md
      - recipes/paddleseg.md
      - recipes/paddledetection.md
      - recipes/tensorflow-detection.md
  - Troubleshooting:
      - troubleshooting/index.md
      - troubleshooting/stack-expects-equal-size.md
      - troubleshooting/each-element-equal-size.md
      - troubleshooting/storage-not-resizable.md
      - troubleshooting/shared-memory.md
      - troubleshooting/same-shape.md
      - troubleshooting/blocking-queue-killed.md
      - troubleshooting/cannot-batch-tensors.md
  - Reference:
      - install.md
      - reference.md
      - cli.md
      - default-collate.md
      - migrating.md
      - benchmarks.md
      - exact-models.md
      - architecture.md
