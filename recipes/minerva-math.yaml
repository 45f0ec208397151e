# Distribution shift: train on MATH, and evaluate on Minerva Math. Needs a GPU.
extends: math

data.files.minerva-math: data/raw/minerva-math/test.jsonl
search.split: minerva-math
