"""Rest points, their stability, and how they move with a parameter."""
