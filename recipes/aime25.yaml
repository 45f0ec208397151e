# Distribution shift: train on MATH, and evaluate on AIME25. Needs a GPU.
extends: math

data:
  files:
    train: data/raw/math/train.jsonl
    test: data/raw/math/test500.jsonl
    aime25: data/raw/aime25/test.jsonl
  columns: {}
  validation_size: 500
  clean: true

search: {split: aime25, beam: 32, width: 8, top_p: 0.98, dtype: bfloat16, batch: 16}
