"""Reading numbers, lists and shapes as people type them."""

import decimal
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence

MOST_BETAS = 10**6
_NUMBERS = re.compile(r"[-+]?\.?\d[-+.,:\deE]*")


def joined(arguments: Sequence[str]) -> list[str]:
    """Tie values to their options where argparse would not: `--beta 1 2`, `--fields -1,1`."""
    words: list[str] = []
    for word in arguments:
        before = words[-1] if words and _NUMBERS.fullmatch(word) else ""
        if before.startswith("--beta="):
            words[-1] += f",{word}"
        elif before == "--beta" or (re.fullmatch(r"--\w[-\w]*", before) and word[0] == "-"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a finite number")


def count(text: str) -> int:
    """A whole number from 0, such as 1000000, 1_000_000, 1,000,000 or 1e6."""
    grouped = re.fullmatch(r"\d{1,3}(,\d{3})+", text)
    try:
        value = decimal.Decimal(text.replace(",", "") if grouped else text)
        if 0 <= value < 10**40 and value == int(value):
            return int(value)
    except decimal.InvalidOperation:
        pass
    raise ArgumentTypeError(f"{text!r} is not a whole number from 0, such as 1000 or 1e6")


def betas(text: str) -> list[float]:
    """Numbers with commas between; FIRST:LAST:COUNT stands for evenly spaced ones."""
    return [beta for part in re.split(r"[,\s]+", text.strip(", ")) for beta in _spaced(part)]


def _spaced(text: str) -> list[float]:
    parts = text.split(":")
    if len(parts) == 1:
        return [number(text)]
    if len(parts) != 3 or not parts[2].isdecimal() or not 2 <= int(parts[2]) <= MOST_BETAS:
        raise ArgumentTypeError(
            f"{text!r} is not FIRST:LAST:COUNT, such as 0.1:2:20, with 2 to {MOST_BETAS:,} values"
        )
    first, last, gaps = number(parts[0]), number(parts[1]), int(parts[2]) - 1
    # Rounded, so that 0.1:0.5:5 holds the 0.3 that a person would type.
    return [float(f"{(first * (gaps - k) + last * k) / gaps:.15g}") for k in range(gaps + 1)]


def shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d{1,18}([xX,]\d{1,18})*", text):
        raise ArgumentTypeError(f"{text!r} is not a size such as 20, 8x8 or 4x4x4")
    return tuple(map(int, re.findall(r"\d+", text)))


def law(text: str) -> str | float | tuple[float, ...]:
    """A law's name, a number, or LOW,HIGH."""
    if text[:1].isalpha():
        return text
    bounds = tuple(map(number, text.split(",")))
    return bounds[0] if len(bounds) == 1 else bounds


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
