"""One entry of what `transform` is given: fields that share their draws, and their ops."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tfbridge.vision.program import Op
from tfbridge.vision.targets import Boxes, Keypoints, Masks


class View(NamedTuple):
    name: str  # empty where the result keeps its field's name
    number: int  # which keys its draws
    ops: tuple[Op, ...]

    def of(self, field: str) -> str:
        return f"{field}/{self.name}" if self.name else field


@dataclass(frozen=True)
class Group:
    pixels: list[str | Masks]
    marks: list[Boxes | Keypoints]
    views: list[View]
    is_resumed: bool = False  # after a user's function

    @staticmethod
    def of(key: Any, views: list[View]) -> Group:
        fields = key if isinstance(key, tuple) else (key,)
        marks = [one for one in fields if isinstance(one, Boxes | Keypoints)]
        if not fields or isinstance(fields[0], Boxes | Keypoints):
            raise ValueError(f'transform needs an image first, as in ("image", *{fields!r})')
        group = Group([one for one in fields if one not in marks], marks, views)
        moved = Counter(group.moved)
        if repeated := [name for name in moved if moved[name] > 1 and marks]:
            raise ValueError(f"transform names {repeated[0]!r} twice in one tuple")
        return group

    @property
    def images(self) -> list[str]:
        return [one for one in self.pixels if not isinstance(one, Masks)]

    @property
    def pixel_names(self) -> list[str]:
        return [one.field if isinstance(one, Masks) else one for one in self.pixels]

    @property
    def moved(self) -> list[str]:
        return self.pixel_names + [name for mark in self.marks for name in mark.fields]

    @property
    def thinned(self) -> list[str]:
        """The fields that lose a row with each box."""
        boxes = [one for one in self.marks if isinstance(one, Boxes)]
        return [name for one in boxes for name in (*one.fields, *one.labels)]

    @property
    def reads(self) -> list[str]:
        return [*dict.fromkeys(self.moved + self.thinned)]

    @property
    def gives(self) -> dict[str, str]:
        """Each result, and the field that it is made from."""
        return {view.of(name): name for name in self.reads for view in self.views}

    def going_on(self, name: str, view: View) -> Group:
        """For more ops on the results of one view."""
        renamed = View(name, 0, ()).of

        def followed(one: Any) -> Any:
            if isinstance(one, Boxes):
                return replace(
                    one, field=[*map(renamed, one.fields)], labels=[*map(renamed, one.labels)]
                )
            return renamed(one) if isinstance(one, str) else replace(one, field=renamed(one.field))

        return Group([*map(followed, self.pixels)], [*map(followed, self.marks)], [view], True)
