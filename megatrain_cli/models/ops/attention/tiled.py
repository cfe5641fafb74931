"""attention_kernels.py's job in plain fp32 operations, a tile of scores at a time, for where no kernel applies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain_cli.core.buffers import SCORE_TILE


@dataclass(frozen=True)
class Tiled:
    """If `causal`, the last query stands at the last key, and sees `reach` keys before it, or with -1 all."""

    causal: bool
    reach: int
    scale: float
    softcap: float | None

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        query, key, value = inputs
        output = query.new_zeros(*query.shape[:2], value.shape[2], dtype=torch.float32)
        logs = output.new_full(query.shape[:2], -torch.inf)
        for queries, keys, unseen in self._tiles(query, key):
            scores = self._scores(_grouped(query[queries], key), key[keys].float(), unseen)
            before = _grouped(logs[queries], key)
            after = torch.logaddexp(before, scores.logsumexp(-1))
            part = torch.einsum("qhgk,khd->qhgd", scores.sub_(after[..., None]).exp_(), value[keys].float())
            _grouped(output[queries], key).mul_((before - after).exp()[..., None]).add_(part)
            before.copy_(after)
        return output, logs.t()

    def backward(self, tensors: Sequence[Tensor], logs: Tensor) -> list[Tensor]:
        grad_output, query, key, value, output = tensors
        of_query, of_key, of_value = (torch.zeros_like(part, dtype=torch.float32) for part in (query, key, value))
        for queries, keys, unseen in self._tiles(query, key):
            own_query, own_upstream, own_output, own_logs = (
                _grouped(part[queries], key) for part in (query, grad_output, output, logs.t())
            )
            own_key = key[keys].float()
            scores = self._scores(own_query, own_key, unseen)
            weights = (scores - own_logs[..., None]).exp_()
            of_value[keys] += torch.einsum("qhgk,qhgd->khd", weights, own_upstream)
            of_scores = torch.einsum("qhgd,khd->qhgk", own_upstream, value[keys].float())
            of_scores.sub_((own_upstream * own_output).sum(-1, keepdim=True)).mul_(weights).mul_(self.scale)
            if self.softcap is not None:  # the slope of tanh. An unseen score's weight is zero already
                of_scores.mul_(scores.div_(self.softcap).clamp_(min=-1).square_().neg_().add_(1))
            of_query[queries] += torch.einsum("qhgk,khd->qhgd", of_scores, own_key).flatten(1, 2)
            of_key[keys] += torch.einsum("qhgk,qhgd->khd", of_scores, own_query)
        return [of_query, of_key, of_value]

    def _scores(self, query: Tensor, key: Tensor, unseen: Tensor | None) -> Tensor:
        scores = torch.einsum("qhgd,khd->qhgk", query, key).mul_(self.scale)
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores if unseen is None else scores.masked_fill_(unseen[:, None, None], -torch.inf)

    def _tiles(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """From the diagonal back, so that every query sees some key of its first tile."""
        lead = len(key) - len(query)
        for start in range(0, len(query), SCORE_TILE):
            stop = min(start + SCORE_TILE, len(query))
            lowest = max(0, lead + start - self.reach) if self.reach >= 0 else 0
            for end in range(lead + stop if self.causal else len(key), lowest, -SCORE_TILE):
                first = max(lowest, end - SCORE_TILE)
                unseen = None
                if self.causal and (end > lead + start + 1 or 0 <= self.reach < lead + stop - 1 - first):
                    positions = torch.arange(lead + start, lead + stop, device=key.device)
                    behind = positions[:, None] - torch.arange(first, end, device=key.device)
                    unseen = (behind < 0) | (behind > self.reach) if self.reach >= 0 else behind < 0
                yield slice(start, stop), slice(first, end), unseen


def _grouped(by_head: Tensor, key: Tensor) -> Tensor:
    """In fp32, with the heads that share a key on an axis of their own."""
    grouped: Tensor = by_head.float().unflatten(1, (key.shape[1], -1))
    return grouped
