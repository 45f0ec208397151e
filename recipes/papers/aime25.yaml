# Distribution shift: train on MATH, and evaluate on AIME25.
# It needs 25 GB on a GPU, and room for its batches.
extends: math

data.files.aime25: data/raw/aime25/test.jsonl
search.split: aime25
search.depth: 50
search.max_tokens: 4096
