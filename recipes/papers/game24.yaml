# All three papers on TS-LLM's split, whose test set is the 362 puzzles that people find hardest:
# a round of iteration, a TD(λ) verifier with UVM's head, and state merging by embedding.

# Its training puzzles are all easy, so we add those that have a card from 14 to 18.
task.options: {largest: 144, cards: 18}
data.files:
  train: data/raw/game24/train_dedup.jsonl
  test: data/raw/game24/test_dedup.jsonl
data.augment: true
data.validation_size: 400
data.practice: 288000

sft.per_problem: 6
sft.replay: 16000
sft.epochs: 3

rollouts.samples: 24
rollouts.validation_samples: 16

iteration.distil: {keep: 4, replay: 16000, epochs: 4}
iteration.evaluate: {cross: false}

search: {temperature: 0.6, budget: 1990, verifier: value, aggregate: best, seeds: [0, 1, 2]}

searches:
  greedy: {method: greedy, seeds: [0]}
  best-of-n: {method: sample, seeds: [0]}
  all-three: {method: litesearch, n: 20, root_width: 100, width: 8, expected_accuracy: 0.99,
              select: ucb, confidence: 0.25, merge: embedding, embedder: steps, versus: best-of-n}

recommended: all-three
