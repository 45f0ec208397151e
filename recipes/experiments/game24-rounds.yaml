# Three rounds of iteration, beside other ways to train the policy on as many sampled tokens.
rounds:
  r1: {after: .}
  r2: {after: rounds/r1}
  r3: {after: rounds/r2}

baselines:
  control: {method: rejection, tokens: 1}  # finds nothing: what the longer training alone brings
  rejection: {method: rejection, tokens: &tokens 2180000, sampling: {temperature: 0.7}}
  ppo: &online {method: ppo, tokens: *tokens, problems: 32, samples: 8, batch_size: 128, passes: 1,
                optimiser: muon, learning_rate: 1.0e-3, kl: 0.01, critic: value,
                sampling: {temperature: 0.7}}
  grpo: {<<: *online, method: grpo, batch_size: 256, critic: null}
