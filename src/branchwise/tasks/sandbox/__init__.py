"""Running a model's programs where they can do no harm."""
