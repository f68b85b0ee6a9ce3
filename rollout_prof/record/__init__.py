"""The recorder: it runs inside the training process and knows no framework."""
