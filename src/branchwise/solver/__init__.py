"""A task, an engine and a method put together."""
