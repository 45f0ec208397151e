"""Answers the requests of many searches at once, computing each token prefix once."""
