# All three papers on TS-LLM's split, whose test set is the 362 puzzles that people find hardest:
# a round of iteration, a TD(λ) verifier with UVM's head, and state merging by embedding.
data.files:
  train: data/raw/game24/train_dedup.jsonl
  test: data/raw/game24/test_dedup.jsonl
data.practice: 192000

iteration.evaluate: {cross: false}

search: {temperature: 0.6, budget: 1900, verifier: value, aggregate: best, seeds: [0, 1, 2]}

searches:
  greedy: {method: greedy, seeds: [0]}
  best-of-n: {method: sample, temperature: 0.45, seeds: [0]}
  all-three: {method: litesearch, root_width: 50, width: 16, expected_accuracy: 0.99, select: ucb,
              confidence: 0.25, merge: embedding, embedder: steps, versus: best-of-n}

recommended: all-three
