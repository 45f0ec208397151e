# Distribution shift: train on MATH, and evaluate on AIME25. Needs a GPU.
extends: math

data.files.aime25: data/raw/aime25/test.jsonl
search.split: aime25
