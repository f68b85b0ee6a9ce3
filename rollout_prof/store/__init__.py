"""The run format: what the recorder writes and the analysis reads."""
