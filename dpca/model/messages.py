"""Drift, new levels, recall, and how a refit differs, in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dpca.errors import counted, listed

_STUCK = 0.01
_MOVED = 0.2
_WIDER = 1.25
_MISSING = 0.1
_OTHER_DIRECTION = 45


def of_drift(
    verdict: Mapping[str, Any], columns: Sequence[tuple[str, bool]], blamed: Mapping[str, int]
) -> str:
    """Put a verdict on drift in words.

    Each of `columns` comes with whether it is a level. `blamed` counts the `rows` that are to
    blame, and those of them that are `zeros` or `uniform`.
    """
    rows = verdict["rows"]
    retains = (
        f"The model retains {verdict['retained']:.1%} of the variance of the {rows:,} new rows, "
        f"against {verdict['retained_at_fit']:.1%} at its fit."
    )
    if not verdict["drifted"]:
        return f"No drift. {retains}"
    sentences = ["Drift, over the batches since the fit."]
    if verdict["sudden"]:
        where = f" in {listed(verdict['places'], 5)}" if verdict["places"] else ""
        some = f", {blamed['rows']:,} of the {rows:,} new rows" if blamed["rows"] < rows else ""
        sentences = [f"Drift{where}{some}."]
        for kind, words in (("zeros", "are all zeros"), ("uniform", "have one value throughout")):
            if (share := blamed[kind] / blamed["rows"]) >= 0.01:
                sentences.append(f"{share:.0%} of these rows {words}.")
    changed = [
        f"{column} ({_change(feature, is_level)})"
        for (column, is_level), feature in zip(columns, verdict["features"], strict=True)
        if feature["score"] > 1
    ]
    if changed:
        sentences.append(f"Most changed: {listed(changed)}.")
    else:
        sentences.append("The features now vary together in another way.")
    return " ".join([*sentences, retains])


def _change(feature: Mapping[str, float], is_level: bool) -> str:
    """Say how one feature has changed."""
    missing = feature["missing"]
    before = feature["missing_at_fit"]
    if abs(missing - before) > _MISSING:
        what = "its column is missing or has a new level" if is_level else "missing"
        return f"{what} in {missing:.0%} of rows, against {before:.0%}"
    shift = feature["mean_shift"]
    spread = feature["spread_ratio"]
    words = []
    if spread < _STUCK:
        words.append("stuck at one value")
    elif not 1 / _WIDER < spread < _WIDER:
        words.append(f"{two_digits(spread)} times the spread")
    if abs(shift) > _MOVED:
        words.append(f"mean {'up' if shift > 0 else 'down'} by {two_digits(abs(shift))} sd")
    return ", ".join(words) or "distributed otherwise"


def two_digits(number: float) -> str:
    """Spell a number with two significant digits."""
    return f"{float(f'{number:.2g}'):,g}"


def of_unseen(counts: Mapping[str, int]) -> str:
    """Say in how many rows each categorical column had a level that the fit did not see."""
    columns = [f"{name} in {counted(count, 'row')}" for name, count in counts.items() if count]
    return f"Levels that the fit did not see, scored as none of the known ones: {listed(columns)}."


def of_recall(found: Mapping[str, Any], components: int) -> str:
    """Say what recall so many `components` reach, and how that was measured."""
    kept = next(point for point in found["curve"] if point["components"] == components)
    text = (
        f"Recall: {kept['recall']:.3f} ± {kept['uncertainty']:.3f} of the ten nearest by "
        f"{found['metric']}, in {counted(kept['bytes'], 'byte')} a row as {found['dtype']}. It was "
        f"measured with {found['queries']:,} held-out queries among {found['sample']:,} rows."
    )
    if found["sample"] > 0.95 * found["rows"]:
        return text
    if kept["recall"] < kept["sample_recall"]:
        return (
            f"{text} There it is {kept['sample_recall']:.3f}, and falls as rows are added, which "
            f"is allowed for up to all {found['rows']:,}."
        )
    return f"{text} It does not fall as rows are added, so all {found['rows']:,} should do as well."


def of_clipping(count: int) -> str:
    """Say how many scores were beyond the range of int8."""
    return f"Clipped to the range of int8: {counted(count, 'value')}."


def of_turning(change: Mapping[str, Any]) -> str:
    """Say how the components of a refit differ from those before it."""
    degrees = change["degrees_turned"]
    before = f"The previous model had {counted(change['components_before'], 'component')}"
    turned = [f"pc{n}" for n, angle in enumerate(degrees, 1) if angle > _OTHER_DIRECTION]
    if not turned:
        return f"{before}. They have turned by at most {max(degrees):.1f}°."
    verb = "points" if len(turned) == 1 else "point"
    text = (
        f"{before}, of which {listed(turned, 5)} now {verb} another way, by up to "
        f"{max(degrees):.0f}°."
    )
    is_another = "pc1" in turned or 2 * len(turned) > len(degrees)
    return f"This is a different model. {text}" if is_another else text
