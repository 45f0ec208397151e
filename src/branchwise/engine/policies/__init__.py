"""The policy as the engine drives it, one module for each way of sampling."""
