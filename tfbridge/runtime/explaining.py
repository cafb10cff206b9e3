"""What `Dataset.explain` says."""

from __future__ import annotations

from collections.abc import Iterator

from tfbridge.errors import printable
from tfbridge.runtime.node import Node
from tfbridge.runtime.plan import Plan


def explained(plan: Plan) -> str:
    stages = [*_stages(plan.root, "  ")]
    width = max(len(title) for title, _ in stages)
    lines = [f"{title:{width}}  on {level}" for title, level in stages]
    promises = [f"  {promise}: {verdict}" for promise, verdict in _promises(plan)]
    return "\n".join(["Stages", *lines, "Promises", *promises])


def _stages(node: Node, indent: str) -> Iterator[tuple[str, str]]:
    """The inputs of a stage that has several are set in, each after a dash."""
    for one in node.inputs:
        if len(node.inputs) == 1:
            yield from _stages(one, indent)
            continue
        (first, level), *rest = _stages(one, f"{indent}  ")
        yield from ((f"{indent}- {first[len(indent) + 2 :]}", level), *rest)
    if node.describe():
        yield indent + printable(node.title()), node.level


def _promises(plan: Plan) -> Iterator[tuple[str, str]]:
    traits = plan.traits
    uncounted, by_files = plan.root.cause_of("counted", False), plan.root.cause_of("by_files", True)
    if traits.endless:
        yield "len()", "no, as it repeats for ever. End it with take(n)"
    else:
        yield "len()", f"no, as {uncounted.why_uncounted()}" if uncounted else "yes"
    if not plan.even:
        yield "Equal steps on all ranks", "no, by shard(even=False)"
    elif uncounted and not traits.endless:
        yield "Equal steps on all ranks", "under tb.Loader, where the ranks vote"
    elif traits.endless or (traits.batch and traits.batch.size > 1):
        yield "Equal steps on all ranks", "yes"
    else:
        yield "Equal steps on all ranks", "yes, but the last rows may fill no step. Use batch(n)"
    elastic = "Same steps, and resuming, at any world size"
    if plan.lanes:
        yield elastic, f"yes, if it divides {plan.lanes}"
    elif traits.batch and traits.batch.is_bucketed and not by_files:
        yield elastic, "resuming only, with the same arguments: a step is a batch for each rank"
    else:
        yield elastic, f"no, as {by_files.why_by_files()}" if by_files else "yes"
