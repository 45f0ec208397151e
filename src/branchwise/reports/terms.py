"""What each column of the report's tables means. A table is followed by the terms that it uses."""

_DIFFERENCE = "on the same problems, with its 95% interval. If that includes 0, it may be chance."

TERMS = {
    "accuracy %": "The share of the problems whose chosen answer is right.",
    "reward": "The reward model's mean score for the chosen answers. Higher is better.",
    "95% interval": "Where the figure would probably lie on other problems of the same kind.",
    "paired difference": f"This run less the one named, {_DIFFERENCE}",
    "coverage %": "The share of the problems with any right candidate. Accuracy cannot exceed it.",
    "precision %": "The share that a plain majority of this run's candidates would get right. "
    "Answers that tie share the win.",
    "ungraded": "Problems on which the grader failed. They count as neither right nor wrong.",
    "forward passes": "Token positions that the models computed, per problem.",
    "tokens per problem": "Every token that was sampled, including those of abandoned paths.",
    "seconds per problem": "The run's time divided by its problems, which are solved in batches.",
    "GFLOP per problem": "Billions of operations: two for each weight and each distinct token.",
    "kept": "Whether validation supported this rung's model over the best one before it.",
    "added": f"This row less the last one above it that was kept, {_DIFFERENCE}",
    "examples": "The solutions that the rung could learn from.",
    "seconds in all": "The time that the rung took, with its search and its validation.",
    "n": "The number of samples per problem.",
    "pass %": "Any of the n samples is right. No rule can do better.",
    "majority %": "The most frequent answer is right.",
    "best %": "The sample with the verifier's highest score is right.",
    "weighted %": "The answer with the highest sum of weights, which come from scores, is right.",
    "weighted less majority": f"What the verifier adds to the vote, {_DIFFERENCE}",
    "calibration error": "How far the confidence is from the share that is right, on average.",
    "least confidence": "Answers with a lower confidence are withheld.",
    "asked %": "The share of the problems that reach this tier.",
    "cost per problem": "In sampled tokens, or in money if the searches have a price.",
    "answered %": "The share of the problems that get an answer in this way.",
    "right of those %": "The accuracy of the answers that are given.",
    "on validation": "The share of the validation problems solved, or the mean reward. A search "
    "with a fitted threshold is scored with one that was fitted on other problems.",
    "no right path sampled %": "To lower it, sample more or improve the policy.",
    "sampled and pruned %": "The search dropped a right path. To lower it, widen the search.",
    "finished and outvoted %": "A right solution lost the vote. To lower it, improve the verifier.",
    "greedy": "The result of taking the likeliest token every time, without search.",
    "search": "The result of the recommended search.",
    "change in greedy": f"These models less the first ones, {_DIFFERENCE}",
    "change in search": "The same, for the recommended search.",
    "search on validation": "The figure by which the best round is chosen.",
    "with the old policy": "Search with this round's verifiers and the policy before it.",
    "with the old verifiers": "Search with this round's policy and the verifiers before it.",
    "training tokens in all": "Tokens sampled to train these models, added up over the rounds.",
    "training seconds in all": "The time that took, added up in the same way.",
    "within-problem AUROC": "How often a right solution scores above a wrong one of the same "
    "problem. Chance is 0.5, and 0.75 or more is good.",
    "final AUROC": "The same across all problems. It is often higher, as it also rewards knowing "
    "which problems are hard.",
    "AUROC among siblings, by step": "How often a step that led to a right answer scores above a "
    "sibling that led to a wrong one. Brackets hold the number of such sets of siblings. A tree "
    "search needs this to be high.",
    "Brier score by step": "The mean squared error of the score after step 1, 2 and so on, against "
    "the outcome. 0 is perfect, and always saying 0.5 gives 0.25.",
    "score variance by difficulty": "How much the scores of one problem's right solutions differ. "
    "Lower is better, because search explores too much when they do.",
    "standard deviation": "The verifier's own uncertainty about its scores, on average.",
    "AUROC against familiar": "How often it is less sure of such an input than of a familiar one. "
    "Chance is 0.5, and higher is better.",
    "correlation before": "How well the similarity of two steps' embeddings follows whether they "
    "mean the same, before training. 1 is perfect.",
    "correlation after": "The same, after training.",
    "ranked rightly %": "How often the preferred answer of a pair scores higher. Chance is 50%.",
    "similarity degree": "Sibling steps sampled per distinct step kept. At 1 nothing is merged; "
    "the higher it is, the more merging saves and the less varied the policy is.",
    "failure": "unsampled: no right path was found. pruned: the search dropped one. "
    "outvoted: one lost the vote. withheld: the right answer was too unsure.",
}
