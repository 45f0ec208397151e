# Fetch on GSM-Plus, with the models that it trains on GSM8K.
# It needs 25 GB on a GPU, and room for its batches.
extends: fetch-gsm8k

data.files.gsm-plus: data/raw/gsm-plus/testmini.jsonl
search.split: gsm-plus
