"""Writes a replay's summary as one page that needs no other file and runs no script."""

import os
from html import escape

from slotwise.replay.summary import BEFORE, NOW, Example, Group, Summary, Times

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --now: #2f6fde; --before: #c77700; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 0 auto; padding: 1rem; }
h1 { font-size: 1.4rem; } h2 { font-size: 1.15rem; margin-top: 2rem; } h3 { font-size: 1rem; }
h1.failed { color: #d33; }
p, td:last-child, h2, summary, .places { overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; }
th { text-align: left; padding: .3rem 1rem .3rem 0; }
td { border-top: 1px solid var(--line); padding: .3rem 1rem .3rem 0; vertical-align: top; }
.count { text-align: right; width: 1%; white-space: nowrap; }
.places { font-family: monospace; font-size: .85rem; max-height: 9rem; overflow-y: auto; }
.pair { display: grid; gap: 0 1rem; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); }
details { border: 1px solid var(--line); border-radius: 6px; margin: .6rem 0; padding: .5rem; }
pre { background: #8881; margin: .2rem 0 .6rem; padding: .5rem; white-space: pre-wrap;
  overflow-wrap: anywhere; max-height: 18rem; overflow-y: auto; }
mark { background: #f5b94266; color: inherit; }
figure { margin: 1rem 0 0; max-width: 540px; }
svg { width: 100%; } svg text { fill: currentColor; font-size: 12px; }
.Now { color: var(--now); } .Before { color: var(--before); }
rect { fill: currentColor; } line { stroke: var(--line); }
"""
_LEFT, _TOP, _WIDTH, _HEIGHT = 56, 8, 400, 70  # of a plot's bars, inside its labels


def _histogram(side: str, times: Times, low: int, high: int, tallest: int) -> str:
    step, bottom, right = _WIDTH / (high - low + 1), _TOP + _HEIGHT, _LEFT + _WIDTH
    shapes = []
    for count in sorted({0, tallest // 2, tallest}):
        y = bottom - _HEIGHT * count / tallest
        shapes.append(f'<line x1="{_LEFT}" x2="{right}" y1="{y:.1f}" y2="{y:.1f}"/>')
        shapes.append(f'<text x="{_LEFT - 5}" y="{y + 4:.1f}" text-anchor="end">{count}</text>')
    for bucket, count in times.counts.items():
        x, height = _LEFT + (bucket - low) * step, max(_HEIGHT * count / tallest, 1)
        shapes.append(
            f'<rect class="{side}" x="{x:.1f}" y="{bottom - height:.1f}" width="{step * 0.9:.1f}" '
            f'height="{height:.1f}"><title>{count} at about {Times.label(bucket)}</title></rect>'
        )
    for bucket, anchor in ((low, "start"), ((low + high) // 2, "middle"), (high, "end")):
        x, label = _LEFT + (bucket - low + 0.45) * step, Times.label(bucket)
        shapes.append(f'<text x="{x:.1f}" y="{bottom + 16}" text-anchor="{anchor}">{label}</text>')
    return (
        f'<div><b class="{side}">{side}</b>: {times}</div><svg role="img" aria-label="{side}" '
        f'viewBox="0 0 {right} {bottom + 22}">{"".join(shapes)}</svg>'
    )


def _plot(name: str, sides: dict[str, Times]) -> str:
    """Draw one histogram under the other on the same axes, so that neither hides the other."""
    sides = {side: times for side, times in sides.items() if times.counts}
    if not sides:
        return ""
    buckets = [bucket for times in sides.values() for bucket in times.counts]
    low, high = min(buckets) - 2, max(buckets) + 2
    tallest = max(count for times in sides.values() for count in times.counts.values())
    drawn = "".join(_histogram(side, times, low, high, tallest) for side, times in sides.items())
    caption = "Number of requests, by duration on a logarithmic scale"
    return f"<figure><h3>{name}</h3>{drawn}<figcaption>{caption}</figcaption></figure>"


def _pane(side: str, text: str, shared: int) -> str:
    marked = f"{escape(text[:shared])}<mark>{escape(text[shared:])}</mark>"
    # HTML drops a line break that directly follows <pre>, so the text's own must not be the first.
    return f'<div><b class="{side}">{side}</b><pre>\n{marked}</pre></div>'


def _example(example: Example, is_open: bool) -> str:
    note = f"At <code>{escape(example.field)}</code>. " if example.field else ""
    if example.old is None:
        panes = _pane(NOW, example.new, len(example.new))
    else:
        shared = len(os.path.commonprefix([example.old, example.new]))  # noqa: RUF071
        panes = _pane(BEFORE, example.old, shared) + _pane(NOW, example.new, shared)
        if example.omitted:
            note += f"They part after {example.omitted + shared:,} characters, "
            note += f"of which the last {shared} are shown."
    return (
        f"<details{' open' if is_open else ''}><summary>{escape(example.where)}</summary>"
        f"Request<pre>{escape(example.request)}</pre>{note}"
        f'<div class="pair">{panes}</div></details>'
    )


def _section(title: str, cause: str, group: Group, is_open: bool) -> str:
    places = "<br>".join(map(escape, group.places.rows()))
    if not places:
        return ""
    html = f'<h2>{title}: {escape(cause)}</h2><div class="places">{places}</div>'
    if 0 < len(group.examples) < group.count:
        html += f"<p>The first {len(group.examples)} of {group.count} follow.</p>"
    return html + "".join(_example(example, is_open) for example in group.examples)


def _adapters(summary: Summary) -> str:
    rows = "".join(
        f'<tr><td class="count">{counts.bad}<td class="count">{counts.requests}<td>{escape(name)}'
        for name, counts in summary.by_adapter()
    )
    if not rows:
        return ""
    head = '<tr><th class="count">Wrong<th class="count">Requests<th>Named in the request'
    title = "Failed or really differed, by adapter or model"
    return f'<h2>{title}</h2><table id="adapters">{head}{rows}</table>'


def page(summary: Summary, before: str, now: str) -> str:
    """`before` and `now` say where the two sides' replies came from."""
    groups = [
        (outcome.value, cause, group, outcome.is_bad)
        for outcome, items in summary.by_outcome()
        for cause, group in items
    ]
    groups += [("Broken lines, skipped", *item, False) for item in summary.broken.items()]
    table = "".join(
        f'<tr><td class="count">{group.count}<td>{title}<td>{escape(cause)}'
        for title, cause, group, _ in groups
    )
    sides = "<br>".join(
        f'<b class="{side}">{side}</b>: {escape(source)}'
        for side, source in ((BEFORE, before), (NOW, now))
    )
    plots = "".join(_plot(name, times) for name, times in summary.times.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
        f"""style-src 'unsafe-inline'"><title>Slotwise replay</title><style>{_STYLE}</style>"""
        f'<h1 class="{"failed" if summary.has_failed else ""}">{summary.headline}</h1>'
        f'<p>{sides}</p><table>{table}</table>{_adapters(summary)}<div class="pair">{plots}</div>'
        f"{''.join(_section(*group) for group in groups)}</html>"
    )
