"""Nash equilibria and regret."""
