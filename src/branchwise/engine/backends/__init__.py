"""Where a policy runs: on torch in this process, on vLLM, or on a server."""
