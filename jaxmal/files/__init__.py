"""Reading, writing and converting games."""
