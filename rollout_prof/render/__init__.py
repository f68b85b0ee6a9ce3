"""One file for each output format. No arithmetic beyond units."""
