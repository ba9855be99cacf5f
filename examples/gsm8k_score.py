"""GSM8K-style exact match, for `--scorer examples/gsm8k_score.py:exact_match`.

A row's `answer` ends in `#### NUMBER`, or is that number alone.
"""

import re
from decimal import Decimal

NUMBER = re.compile(r"(?:(?<!\d)-)?\d+(?:,\d{3})*(?:\.\d+)?")


def final_number(text: str) -> Decimal | None:
    """The first number after `####`; without that mark, the last number."""
    before, mark, after = text.partition("####")
    numbers = NUMBER.findall(after)[:1] if mark else NUMBER.findall(before)[-1:]
    return Decimal(numbers[0].replace(",", "")) if numbers else None


def exact_match(prompt: object, completion: str, row: dict[str, object]) -> bool:
    expected = final_number(str(row["answer"]))
    return expected is not None and final_number(completion) == expected
