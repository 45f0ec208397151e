# UVM's RTN-MATH: the verifier learns MATH's labels on random tokens.
# It needs 25 GB on a GPU, and room for its batches.
extends: math

verifiers:
  value: {batch_size: 8, accumulation: 64, learning_rate: 2.0e-5, head_learning_rate: 2.0e-4,
          schedule: linear, gradient_checkpointing: true, uncertainty: {components: 10},
          random_tokens: true}
