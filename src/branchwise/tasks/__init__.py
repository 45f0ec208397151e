"""Problems, step formats, answer extraction and grading."""
