# Train on GSM8K, and evaluate on it and on its perturbed copies.
# It needs 25 GB on a GPU, and room for its batches.
extends: gsm8k

data.files.gsm-plus: data/raw/gsm-plus/testmini.jsonl

searches:
  greedy: {method: greedy}
  beam: {method: beam, beam: 5, width: 5, verifier: value}
  plus-greedy: {method: greedy, split: gsm-plus}
  plus-beam: {method: beam, beam: 5, width: 5, verifier: value, split: gsm-plus}
