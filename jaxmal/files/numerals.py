"""Numbers as files spell them."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import pandas as pd

# No two parts can match the same digits, so a long run of them fails quickly.
_NUMBER = re.compile(r"[-−+]?(\d{1,300}/(?=0*[1-9])\d{1,300}|(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?)")
_HALF = r"([-−+]?[\d./]{1,300}+(?:[eE][-+]?\d+)?)"
PAIR = re.compile(rf"[(\[]?\s*{_HALF}\s*[,;|]\s*{_HALF}\s*[)\]]?")
# The mark in these could be a decimal point or could group thousands.
_MAYBE_GROUPED = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_payoff(text: str) -> bool:
    return is_number(text.rstrip("% ")) or bool(PAIR.fullmatch(text))


def numbers(texts: Sequence[str], where: Callable[[int], str]) -> np.ndarray:
    """Decimals, with either mark, or fractions. `where` says where in the file a position of `texts` is."""
    values = pd.to_numeric(np.array(texts, object), errors="coerce").astype(float)
    for position in np.flatnonzero(~np.isfinite(values)).tolist():
        if not is_number(text := texts[position]):
            found = repr(text[:40]) if text else "nothing"
            raise ValueError(f"{where(position)} has {found}, but needs a number such as 0.25 or 1/4")
        text = text.replace("−", "-").replace(",", ".")
        values[position] = Fraction(text) if "/" in text else text
    return values


def check_decimal_marks(texts: Sequence[str], given: str | None, usual: str) -> None:
    """All numbers need one mark: the given one, else one that cannot be grouping thousands, else the usual one."""
    marked = {mark: [text for text in texts if mark in text] for mark in ".,"}
    clear = [mark for mark, own in marked.items() if not all(map(_MAYBE_GROUPED.fullmatch, own))]
    other = "," if (given or max(clear, key=lambda mark: len(marked[mark]), default=usual)) == "." else "."
    if marked[other]:
        raise ValueError(
            f'{marked[other][0]:.40} is ambiguous: its "{other}" may not be a decimal mark. '
            f'Use one mark and no thousands separators, or pass decimal="{other}"'
        )
