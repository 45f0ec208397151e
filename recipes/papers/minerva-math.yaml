# Distribution shift: train on MATH, and evaluate on Minerva Math.
# It needs 25 GB on a GPU, and room for its batches.
extends: math

data.files.minerva-math: data/raw/minerva-math/test.jsonl
search.split: minerva-math
search.depth: 50
search.max_tokens: 4096
