"""One run of a differential equation."""
