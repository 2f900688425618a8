"""One run of sampled or observed play."""
