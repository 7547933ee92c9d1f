"""Time to first token by percentile, one curve per policy: as bars for a terminal and as SVG."""

from collections.abc import Iterator, Sequence
from html import escape
from math import ceil, floor, log10

from fleet.bench.simulate.replay import Result
from fleet.bench.trace import percentile

_BAR_WIDTH = 48
_SHADES = ((0.5, "█"), (0.9, "▒"), (0.99, "░"))
# Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_LEFT = 60
_TOP = 44
_WIDTH = 560
_HEIGHT = 300
_MIN_SECONDS = 0.001


def terminal_plot(results: Sequence[Result]) -> Iterator[str]:
    longest = max(percentile(result.first_token_seconds, 0.99) for result in results) or 1
    label = max(len(result.policy) for result in results)
    yield "Time to first token:  " + "  ".join(f"{shade} to p{share * 100:g}" for share, shade in _SHADES)
    for result in results:
        bar = ""
        seconds = 0.0
        for share, shade in _SHADES:
            seconds = percentile(result.first_token_seconds, share)
            bar = bar.ljust(round(seconds / longest * _BAR_WIDTH), shade)
        yield f"{result.policy:{label}}  {bar} {seconds:.2f} s"


def svg_plot(results: Sequence[Result]) -> str:
    low = floor(log10(max(_MIN_SECONDS, min(percentile(result.first_token_seconds, 0.01) for result in results))))
    high = max(low + 1, ceil(log10(max(_MIN_SECONDS, *(result.first_token_seconds[-1] for result in results)))))

    def x(seconds: float) -> float:
        return round(_LEFT + (log10(max(seconds, 10**low)) - low) / (high - low) * _WIDTH, 1)

    def y(share: float) -> float:
        return round(_TOP + (1 - share) * _HEIGHT, 1)

    width = _LEFT + _WIDTH + 60 + 8 * max(len(result.policy) for result in results)
    height = _TOP + _HEIGHT + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="24" font-size="15">Requests that have their first token, by time</text>',
    ]
    for seconds in (10.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(seconds)} {_TOP}v{_HEIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{x(seconds)}" y="{y(0) + 20}" text-anchor="middle">{seconds:g} s</text>')
    for share in (0, 0.25, 0.5, 0.75, 1):
        parts.append(f'<path d="M{_LEFT} {y(share)}h{_WIDTH}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(share) + 4}" text-anchor="end">{share:.0%}</text>')
    for index, result in enumerate(results):
        stroke = f'stroke="{_COLOURS[index % len(_COLOURS)]}" stroke-width="2" fill="none"'
        shares = (step / 200 for step in range(201))
        points = " ".join(f"{x(percentile(result.first_token_seconds, share))},{y(share)}" for share in shares)
        left = _LEFT + _WIDTH + 16
        top = _TOP + 10 + 20 * index
        parts.append(f'<polyline points="{points}" {stroke}/><path d="M{left} {top - 4}h18" {stroke}/>')
        parts.append(f'<text x="{left + 24}" y="{top}">{escape(result.policy)}</text>')
    return "\n".join([*parts, "</svg>\n"])
