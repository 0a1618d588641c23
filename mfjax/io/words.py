"""The numbers of a text format, taken in order, where each failure says what was being read."""

import re
from contextlib import suppress

import numpy as np
from jaxtyping import Bool, Float


class Words:
    def __init__(self, text: str) -> None:
        self._text, self._words, self._next = text, text.split(), 0
        numbers: list[float] = []
        with suppress(ValueError):  # a word that is no number is reported when it is reached
            numbers.extend(map(float, self._words))
        self._numbers = np.array(numbers)

    @property
    def left(self) -> int:
        return len(self._words) - self._next

    @property
    def ahead(self) -> Float[np.ndarray, " numbers"]:
        """What is left, up to the first word that is no number."""
        return self._numbers[self._next :]

    def numbers(self, count: int, what: str) -> Float[np.ndarray, " count"]:
        if count > self.left:
            raise ValueError(
                f"the file ends in {what}, which needs {count:,} numbers where {self.left:,} are "
                "left. It is cut off, or a count before this is wrong: check it against its source."
            )
        if len(numbers := self.ahead[:count]) < count:
            raise ValueError(
                f"{what} holds {self._words[len(self._numbers)][:40]!r}, which is not a number. "
                "Separate numbers by white space, and write decimals with a point."
            )
        self._next += count
        return numbers

    def integers(self, count: int, what: str) -> list[int]:
        numbers = self.numbers(count, what).tolist()
        for number in numbers:
            if not (number.is_integer() and 0 <= number < 2**63):
                raise ValueError(
                    f"{what} holds {number:g} where a whole number from 0 up belongs. "
                    "Check it, and the length of what comes before it."
                )
        return list(map(int, numbers))

    def integer(self, what: str) -> int:
        return self.integers(1, what)[0]

    def potentials(self, count: int, what: str, logs: bool = False) -> Float[np.ndarray, " count"]:
        return check_potentials(self.numbers(count, what), what, logs)

    def skip_appendix(self) -> None:
        """Pass over whole lines of numbers at the end, where some programs add their evidence."""
        lines, count = self._text.split("\n") if self.left else [], 0
        while count < self.left:
            count += len(lines.pop().split())
        rest = self._words[self._next :]
        if count == self.left and all(re.fullmatch(r"[-+.\deE]+", word) for word in rest):
            self._next += count

    def finish(self, what: str) -> None:
        if self.left:
            raise ValueError(
                f"{self.left:,} more words follow {what}, where the file should end. "
                "Check its length and the counts before it, or remove them."
            )


def are_potentials(numbers: Float[np.ndarray, " n"], logs: bool) -> Bool[np.ndarray, " n"]:
    return (numbers < np.inf) & (logs | (numbers >= 0))


def check_potentials(numbers: np.ndarray, what: str, logs: bool = False) -> np.ndarray:
    if len(wrong := numbers[~are_potentials(numbers, logs)]):
        rest = "and not negative. A UAI file of logarithms must be named .LG."
        raise ValueError(
            f"{what} holds {wrong[0]:g}, but entries must be finite "
            + ("or -inf. Check it." if logs else rest)
        )
    return numbers
