"""Games, and a catalogue of them."""

from jaxmal.games.catalogue import (
    battle_of_the_sexes,
    common_interest,
    correlated_gaussian,
    ecological_public_good,
    hawk_dove,
    matching_pennies,
    n_player_stag_hunt,
    no_pure_equilibrium,
    pricing,
    prisoners_dilemma,
    public_goods,
    random_game,
    rock_paper_scissors,
    stag_hunt,
    threshold_public_good,
    two_state_prisoners_dilemma,
    volunteers_dilemma,
)
from jaxmal.games.memory import with_memory

__all__ = [
    "battle_of_the_sexes",
    "common_interest",
    "correlated_gaussian",
    "ecological_public_good",
    "hawk_dove",
    "matching_pennies",
    "n_player_stag_hunt",
    "no_pure_equilibrium",
    "pricing",
    "prisoners_dilemma",
    "public_goods",
    "random_game",
    "rock_paper_scissors",
    "stag_hunt",
    "threshold_public_good",
    "two_state_prisoners_dilemma",
    "volunteers_dilemma",
    "with_memory",
]
