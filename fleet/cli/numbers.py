"""The type of options that take a real number."""

import math
from typing import Any

import click


class Finite(click.FloatRange):
    """`click.FloatRange` lets `nan` through, as it is beyond no bound."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


POSITIVE = Finite(1e-6)
