# The default run for your own model and problems, sampling on vLLM.
# vLLM ends before a rung trains and starts again after it, so one GPU serves both.
extends: adapt

rollouts.sampling: &sampling {temperature: 0.7, batch: 256, dtype: auto, backend: vllm}
search: *sampling
adapting.search.batch: 256
