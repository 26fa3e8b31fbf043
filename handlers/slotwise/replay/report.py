"""Writes a replay's summary as one page that needs no other file and runs no script."""

import os
from html import escape

from slotwise.replay.compare import Outcome
from slotwise.replay.summary import Example, Group, Summary, Times

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --target: #2f6fde; --against: #d98a1c; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 0 auto; padding: 1rem; }
h1 { font-size: 1.4rem; } h2 { font-size: 1.15rem; margin-top: 2rem; } h3 { font-size: 1rem; }
h1.failed { color: #d33; }
p, td, h2, summary { overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; }
td { border-top: 1px solid var(--line); padding: .3rem .6rem .3rem 0; vertical-align: top; }
td:first-child { text-align: right; width: 4em; white-space: nowrap; }
.pair { display: grid; gap: 0 1rem; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); }
details { border: 1px solid var(--line); border-radius: 6px; margin: .6rem 0; padding: .5rem; }
pre { background: #8881; margin: .2rem 0 .6rem; padding: .5rem; white-space: pre-wrap;
  overflow-wrap: anywhere; max-height: 18rem; overflow-y: auto; }
mark { background: #f5b94266; color: inherit; }
figure { margin: 0; } svg { width: 100%; } svg text { fill: currentColor; font-size: 12px; }
.target { color: var(--target); } .against { color: var(--against); }
rect { fill: currentColor; opacity: .7; }
"""
_WIDTH, _HEIGHT = 400, 110


def _plot(name: str, sides: dict[str, Times]) -> str:
    sides = {side: times for side, times in sides.items() if times.counts}
    if not sides:
        return ""
    buckets = [bucket for times in sides.values() for bucket in times.counts]
    low, high = min(buckets) - 2, max(buckets) + 2
    step = _WIDTH / (high - low + 1)
    tallest = max(count for times in sides.values() for count in times.counts.values())
    shapes = [f'<line x2="{_WIDTH}" y1="{_HEIGHT}" y2="{_HEIGHT}" stroke="gray"/>']
    for side, times in sides.items():
        for bucket, count in times.counts.items():
            height = max(_HEIGHT * count / tallest, 1)
            shapes.append(
                f'<rect class="{side}" x="{(bucket - low) * step:.1f}" y="{_HEIGHT - height:.1f}" '
                f'width="{step * 0.9:.1f}" height="{height:.1f}">'
                f"<title>{count} at about {Times.label(bucket)}</title></rect>"
            )
    ticks = ((0, "start", low), (_WIDTH / 2, "middle", (low + high) // 2), (_WIDTH, "end", high))
    for x, anchor, bucket in ticks:
        label = Times.label(bucket)
        shapes.append(f'<text x="{x}" y="{_HEIGHT + 16}" text-anchor="{anchor}">{label}</text>')
    legend = "".join(f'<br><span class="{side}">{side}</span>: {t}' for side, t in sides.items())
    return (
        f'<figure><h3>{name}</h3><svg role="img" aria-label="{name}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT + 20}">{"".join(shapes)}</svg>'
        f"<figcaption>Requests by duration, on a logarithmic scale{legend}</figcaption></figure>"
    )


def _side(title: str, text: str, shared: int) -> str:
    marked = f"{escape(text[:shared])}<mark>{escape(text[shared:])}</mark>"
    return f"<div>{title}<pre>{marked}</pre></div>"


def _example(example: Example, is_open: bool) -> str:
    if example.old is None:
        sides = _side("Reply", example.new, len(example.new))
    else:
        shared = len(os.path.commonprefix([example.old, example.new]))  # noqa: RUF071
        sides = _side("Before", example.old, shared) + _side("Now", example.new, shared)
    return (
        f"<details{' open' if is_open else ''}><summary>{escape(example.where)}</summary>"
        f'Request<pre>{escape(example.request)}</pre><div class="pair">{sides}</div></details>'
    )


def _examples(outcome: Outcome, cause: str, group: Group) -> str:
    if not group.examples:
        return ""
    shown = f" (the first {len(group.examples)})" if group.count > len(group.examples) else ""
    is_open = outcome in (Outcome.DIFFERENT, Outcome.FAILED)
    examples = "".join(_example(example, is_open) for example in group.examples)
    return f"<h2>{outcome.value}: {escape(cause)}{shown}</h2>{examples}"


def page(summary: Summary, about: str) -> str:
    groups = [(outcome, *item) for outcome, items in summary.by_outcome() for item in items]
    rows = [(group.count, outcome.value, cause) for outcome, cause, group in groups]
    if summary.skipped:
        first = summary.first_skipped[0]
        rows.append((summary.skipped, "Broken lines, skipped", f"{first.where}: {first.reason}"))
    table = "".join(f"<tr><td>{n}<td>{kind}<td>{escape(cause)}" for n, kind, cause in rows)
    plots = "".join(_plot(name, sides) for name, sides in summary.times.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
        f"""style-src 'unsafe-inline'"><title>Slotwise replay</title><style>{_STYLE}</style>"""
        f'<h1 class="{"failed" if summary.has_failed else ""}">{summary.headline}</h1>'
        f'<p>{escape(about)}</p><table>{table}</table><div class="pair">{plots}</div>'
        f"{''.join(_examples(*group) for group in groups)}</html>"
    )
