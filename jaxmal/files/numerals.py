"""Numbers as files spell them."""

import re
from collections.abc import Iterable
from fractions import Fraction

# No two parts can match the same digits, so a long run of them fails quickly.
_NUMBER = re.compile(r"[-−+]?(\d{1,300}/(?=0*[1-9])\d{1,300}|(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?)")
_HALF = r"([-−+]?[\d./]{1,300}(?:[eE][-+]?\d+)?)"
PAIR = re.compile(rf"[(\[]?\s*{_HALF}\s*[,;|]\s*{_HALF}\s*[)\]]?")
# The mark in these could be a decimal point or could group thousands.
_MAYBE_GROUPED = re.compile(r"[-−+]?[1-9]\d{0,2}[.,]\d{3}")


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_payoff(text: str) -> bool:
    return is_number(text.rstrip("% ")) or bool(PAIR.fullmatch(text))


def number(text: str, where: str) -> float:
    """A decimal, with either mark, or a fraction."""
    if not is_number(text):
        found = repr(text[:40]) if text else "nothing"
        raise ValueError(f"{where} has {found}, but needs a number such as 0.25 or 1/4")
    text = text.replace("−", "-").replace(",", ".")
    return float(Fraction(text) if "/" in text else text)


def check_decimal_marks(texts: Iterable[str], given: str | None, usual: str) -> None:
    """All numbers need one mark: the given one, else one that cannot be grouping thousands, else the usual one."""
    examples = {
        (mark, bool(_MAYBE_GROUPED.fullmatch(text))): text
        for text in texts
        for mark in ".,"
        if mark in text and is_number(text)
    }
    decimal = given or next((mark for mark, maybe_grouped in examples if not maybe_grouped), usual)
    for (mark, _), text in examples.items():
        if mark != decimal:
            raise ValueError(
                f'{text:.40} is ambiguous: its "{mark}" may not be a decimal mark. '
                f'Use one mark and no thousands separators, or pass decimal="{mark}"'
            )
