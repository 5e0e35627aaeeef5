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
  - Start: index.md
  - Batching:
      - run.md
      - collating.md
      - layouts.md
      - samples.md
      - planning.md
      - doctor.md
      - cli.md
  - Exact results:
      - exact.md
      - exact-torch.md
      - exact-jax.md
      - exact-tensorflow.md
      - exact-paddle.md
      - predict.md
      - exact-models.md
  - PyTorch:
      - loader.md
      - memory.md
      - distributed.md
      - trainers.md
  - Other frameworks:
      - paddle.md
      - tensorflow.md
      - jax.md
  - Detection: geometry.md
  - Recipes:
      - recipes/coco-detection.md
      - recipes/video.md
      - recipes/paddleseg.md
      - recipes/paddledetection.md
      - recipes/tensorflow-detection.md
  - Troubleshooting:
      - troubleshooting/stack-expects-equal-size.md
      - troubleshooting/each-element-equal-size.md
      - troubleshooting/storage-not-resizable.md
      - troubleshooting/same-shape.md
      - troubleshooting/cannot-batch-tensors.md
      - troubleshooting/blocking-queue-killed.md
      - troubleshooting/shared-memory.md
  - Reference:
      - reference.md
      - default-collate.md
      - migrating.md
      - benchmarks.md
      - architecture.md
      - exact-internals.md
