"""A benchmark's result, as a line of JSON."""

import json

import click


def report(benchmark: str, **figures: float | str) -> None:
    rounded = {name: round(value, 3) if isinstance(value, float) else value for name, value in figures.items()}
    click.echo(json.dumps({"benchmark": benchmark, **rounded}))
