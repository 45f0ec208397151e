# The default recipe on TS-LLM's split, whose test set is the 362 puzzles that people find hardest.
data:
  files:
    train: data/raw/game24/train_dedup.jsonl
    test: data/raw/game24/test_dedup.jsonl
  columns: {}
  validation_size: 100
  practice: 96000
