"""What the stages share that decide by the lengths of their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tfbridge.columns.names import no_such_field
from tfbridge.errors import Error
from tfbridge.order.shares import ENDLESS
from tfbridge.runtime.node import Node, Traits
from tfbridge.runtime.state import digest
from tfbridge.stages.holding import Holding

_COUNTS_KEPT = 1024
_MOST_BARREN = 1_000_000


class Planning(Node):
    """Where the lengths are stored ones and the input can seek, all readers make one plan from
    them. Otherwise each reader plans its own rows once it has loaded them."""

    def __init__(self, input: Node, fields: Sequence[str]) -> None:
        names = input.field_names()
        for field in fields:
            if not isinstance(field, str):
                raise TypeError(f"{self.name} takes the name of a field, not {field!r}")
            if names is not None and field not in names:
                raise no_such_field(dict.fromkeys(names), field, self.name)
        self._fields = tuple(fields)
        self._counts: dict[str, int] = {}  # shared with its copies
        super().__init__(input)

    def own_traits(self) -> Traits:
        traits = self.input.traits
        if not traits.seeks or traits.by_files or self._changer:
            return Holding.held_traits(traits)
        return replace(traits, planned=True, count_varies=bool(traits.reordered_by))

    @property
    def level(self) -> str:  # type: ignore[override]
        return "facts" if self.traits.planned else "columns"

    def why_uncounted(self) -> str:
        if self._changer:
            return f"{self._changer} may change the lengths. Use cache() before {self.name}"
        if self.input.traits.seeks:
            return f'each reader runs {self.name} on its own files. Use shard(by="records")'
        return f"{self.name} cannot plan ahead on data that cannot seek. Use cache() before it"

    def why_by_files(self) -> str:
        return self.why_uncounted()

    def remembered(self, epoch: int, count: Callable[[], int], *sharing: object) -> int:
        """A count that takes planning the epoch, once for as long as the files stay the same."""
        if self.traits.endless:
            return ENDLESS
        chain = [node.signature() for node in self.walk()]
        key = digest([epoch * self.traits.count_varies, sharing, chain])
        if (known := self._counts.get(key)) is None:
            if len(self._counts) >= _COUNTS_KEPT:
                self._counts.clear()
            known = self._counts[key] = count()
        return known

    @property
    def _changer(self) -> str | None:
        return next(filter(None, map(self.input.changer, self._fields)), None)


def check_progress(stage: Node, barren: int) -> None:
    """So many examples have come since its last row."""
    if barren:
        stage.context.monitor.check_cancelled()
    if stage.traits.endless and barren > _MOST_BARREN:
        raise Error(
            f"the last {barren:,} examples were too short to give a row, and {stage.name} would "
            "wait for ever; check its fields and their lengths"
        )
