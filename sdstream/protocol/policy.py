"""How a model treats the rows that wait for a label."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from sdstream.errors import InputError
from sdstream.protocol.values import Duration, Label

DAY = 86_400.0


@dataclass(frozen=True)
class Policy:
    """These are also fields of `create`, `configure` and `import`, and keywords of clients."""

    retention: Duration = 120 * DAY
    label_after: Duration | None = None
    default_label: Label | None = None
    default_label_from: Literal["prediction"] | None = None
    score: bool = True

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """This policy with some checked fields changed. None returns a field to its default.

        >>> Policy(label_after=60.0, score=False).changed({"score": None}) == Policy(label_after=60)
        True
        """
        defaults = {"default_label", "default_label_from"}
        given = {name: value for name, value in changes.items() if value is not None}
        if defaults <= given.keys():
            raise InputError("give default_label or default_label_from, not both")
        cleared = {*changes, *(defaults if defaults & given.keys() else ())}
        policy = replace(self, **{name: getattr(Policy, name) for name in cleared} | given)
        for name in defaults:
            if getattr(policy, name) is not None and policy.label_after is None:
                raise InputError(f"{name} needs label_after: how long to wait for a label")
        return policy

    @property
    def has_default(self) -> bool:
        """Whether a row that is given no label takes one."""
        return self.default_label is not None or self.default_label_from is not None

    @property
    def horizon(self) -> float:
        """The age at which a row stops waiting."""
        return self.label_after or self.retention
