# Python problems with tests. `init --data` chooses it for a file that has tests and no answers.
extends: adapt

task:
  name: custom
  grader: code
  prompt: "{question}\nReply with the whole function, in a block that starts with ```python.\n"
  final: "(?m)^```\\s*\\Z"  # what a model says after its code would only cost tokens

rollouts.validation_samples: 8
rollouts.sampling.max_tokens: 512  # models repeat the docstring
search.max_tokens: 512

searches:
  untouched: {method: greedy, policy: models/base, batch: 64}
  greedy: {method: greedy, batch: 64}
  majority: {method: sample, n: 8}
  tested: {method: sample, n: 8, verifier: public-tests, aggregate: best, versus: majority}
  best:
    choose:  # the cheapest that is not clearly worse than the best on validation
      greedy: {method: greedy, batch: 64}
      tested-and-probed: {method: sample, n: 8, verifier: [public-tests, probe], aggregate: best}
      weighted: {method: sample, n: 8, verifier: probe}
      majority: {method: sample, n: 8}
