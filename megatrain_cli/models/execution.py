"""How a model is to be run. The self-check finds the fastest way that is exact."""

from dataclasses import dataclass
from typing import Literal

from megatrain_cli.core.capabilities import FP8_WIDTH_MULTIPLE
from megatrain_cli.models.transforms import Transform


@dataclass(frozen=True)
class ExecutionConfig:
    """A way to run a model. By default, the most cautious."""

    # Ours keeps the documents of a row apart. The other two are the model's own, with its own masks.
    attention: Literal["megatrain", "sdpa", "eager"] = "eager"
    reference: bool = False  # the recipe asks for the model's reference arithmetic
    our_recurrences: bool = True  # and convolutions. The model's own know nothing of documents, and are not compiled
    packing: bool = False
    padding: bool = True  # rows of unequal length may share a micro-batch
    # Why a long row may not be chunked, or None if it may. Not looked into where no row is long.
    why_not_chunked: str | None = "none is long"
    key_factor: int = 1  # such a row's keys are this many times as wide as the config says
    shards_vocabulary: bool = False  # the embedding and the head may be sharded. Not looked into where they are small
    shards_experts: bool = False  # a layer's experts may travel in groups. Not looked into where they are small
    adds_experts: bool = False  # such a layer only adds their output to its own, and so takes fewer phases
    balancing: bool = False  # the loss has a term that balances the experts
    sharing: bool = True  # some layer may read what an earlier one returns, or leaves in a shared mapping
    selects_keys: bool = False  # some example is too long for an indexer to pick all its keys
    idle: frozenset[str] = frozenset()  # parameters that get no gradient from text, which torch.optim leaves alone
    transforms: tuple[Transform, ...] = ()
    only_generates: bool = False  # so every weight counts as frozen, but for those that an adapter brings
    embeds_on_host: bool = False  # an embedding that is only looked up stays there, and its rows in use travel
    fp8: bool = False  # training runs the layers' matmuls in FP8
    fp8_width_multiple: int = FP8_WIDTH_MULTIPLE  # of the matrices that it takes. The self-check's are narrower

    def fields(self) -> dict[str, str | bool]:
        """Its description in summary.json."""
        rows = "packed" if self.packing else "padded" if self.padding else "equal"
        return {"attention": self.attention, "rows": rows, "balancing_loss": self.balancing}

    def costs(self, *, asked_for_packing: bool) -> list[str]:
        """A notice for each way in which this is slower than the recipe would lead one to expect."""
        texts = []
        if not self.padding:
            texts.append("Examples of unequal length affect each other in this model, so none share a micro-batch.")
        elif asked_for_packing and not self.packing:
            texts.append("This model does not keep packed examples apart, so each gets a row of its own.")
        if self.attention != "megatrain" and not self.reference:
            texts.append(f"This model needs its own {self.attention} attention, which can be slower on long rows.")
        if not self.our_recurrences and not self.reference:
            texts.append("This model needs its own convolutions and recurrences, which are slow and not compiled.")
        return texts
