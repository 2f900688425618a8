"""The cells of a state, and their boundaries."""
