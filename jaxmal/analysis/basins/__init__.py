"""Where paths end up, and how fast they part."""
