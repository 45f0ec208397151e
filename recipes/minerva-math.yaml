# Distribution shift: train on MATH, and evaluate on Minerva Math. Needs a GPU.
extends: math

data:
  files:
    train: data/raw/math/train.jsonl
    test: data/raw/math/test500.jsonl
    minerva-math: data/raw/minerva-math/test.jsonl
  columns: {}
  validation_size: 500
  clean: true

search: {split: minerva-math, beam: 32, width: 8, top_p: 0.98, dtype: bfloat16, batch: 16}
