"""Search behind OpenAI's API."""
