"""Rounds, medians, the JSON files and their charts."""

import json
import os
import platform
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

Figures = dict[str, float]
Rounds = dict[str, list[Figures]]
FOLDER = Path(__file__).parent / "results"


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


def alternate(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> Rounds:
    """Run each contender once a round, in an order that reverses, so drift favours none."""
    results: Rounds = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(figures := contenders[name]())
            print(
                f"round {number + 1}  {name}: { ({k: round(v, 2) for k, v in figures.items()}) }",
                flush=True,
            )
    return results


def spread(values: list[float]) -> Figures:
    return {"median": statistics.median(values), "low": min(values), "high": max(values)}


def ratio(results: Rounds, name: str, baseline: str, figure: str) -> dict[str, Any]:
    """Compare two contenders within each round."""
    pairs = zip(results[name], results[baseline], strict=True)
    return {**spread([own[figure] / other[figure] for own, other in pairs]), "to": baseline}


def summarise(results: Rounds, figure: str, baselines: Mapping[str, str]) -> dict[str, Any]:
    """Give each figure's spread, and the ratio of `figure` to its baseline's in the same round."""
    rows = {}
    for name, rounds in results.items():
        row: dict[str, Any] = {key: spread([one[key] for one in rounds]) for key in rounds[0]}
        row["ratio"] = ratio(results, name, baselines[name], figure)
        row["rounds"] = [one[figure] for one in rounds]
        rows[name] = row
    return rows


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 3) if isinstance(value, float) else value


def publish(name: str, title: str, rows: dict[str, Any], rounds: int, **more: Any) -> None:
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    FOLDER.mkdir(exist_ok=True)
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    record = {"title": title, "machine": machine, "rounds": rounds, "rows": rows, **more}
    (FOLDER / f"{name}.json").write_text(json.dumps(_rounded(record), indent=1) + "\n")

    chart, axes = pyplot.subplots(figsize=(8, 1.1 + 0.36 * len(rows)), layout="constrained")
    for position, (label, row) in enumerate(rows.items()):
        low, median, high = (row["ratio"][key] for key in ("low", "median", "high"))
        colour = "#2a6fbb" if label.startswith("Slotwise") else "#b0b4ba"
        axes.barh(
            position,
            median,
            0.6,
            xerr=[[median - low], [high - median]],
            color=colour,
            ecolor="#444",
        )
        axes.annotate(
            f"{median:.2f}", (high, position), (5, 0), textcoords="offset points", va="center"
        )
        print(f"{label:<44} {median:.2f} ({low:.2f} to {high:.2f}) x {row['ratio']['to']}")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"median and range of {rounds} rounds")
    chart.suptitle(title, fontsize=11)
    chart.savefig(FOLDER / f"{name}.png", dpi=100)
