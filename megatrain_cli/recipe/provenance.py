"""Where a loaded recipe's values came from."""

from dataclasses import dataclass, field
from typing import Any

from megatrain_cli.recipe.earlier_run import EarlierRun


@dataclass(frozen=True)
class Provenance:
    written: tuple[str, ...] = ()  # the keys that the file or an override sets
    defaults: dict[str, Any] = field(default_factory=dict)  # today's, or those that the resumed run began with
    folders: tuple[str, ...] = ()  # as `EarlierRun.folders`, with this start's
    resumed: EarlierRun | None = None  # the run in output.dir that this recipe would go on with
    notices: tuple[str, ...] = ()  # what the user should be told of all this
