"""The built-in back ends. Each file declares one, and imports nothing heavy until it is loaded."""
