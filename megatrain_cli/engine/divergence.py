"""The KL divergence between a student's and a teacher's softmax, from all of their logits or from shards of them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def _weighted_gaps(first: Tensor, second: Tensor) -> Tensor:
    """The terms of KL(first || second), from log-probabilities. A token that the first rules out adds nothing."""
    return (first.exp() * (first - second)).where(first > -torch.inf, 0)


class PartOfDivergence(torch.autograd.Function):
    """For each token, in fp32: the divergence within some logits, and the logarithm of each model's normaliser.

    It is KL(teacher || student), or with `reverse` KL(student || teacher). Where one has more logits, the further ones
    are padding, and are left out. It keeps only the logits, and its backward is fused.
    """

    @staticmethod
    def forward(context: Any, student: Tensor, teacher: Tensor, reverse: bool) -> tuple[Tensor, Tensor, Tensor]:
        width = min(student.shape[-1], teacher.shape[-1])
        student_lse = student[:, :width].float().logsumexp(-1)
        teacher_lse = teacher[:, :width].float().logsumexp(-1)
        of_student = student[:, :width] - student_lse[:, None]
        of_teacher = teacher[:, :width] - teacher_lse[:, None]
        gaps = _weighted_gaps(of_student, of_teacher) if reverse else _weighted_gaps(of_teacher, of_student)
        divergence = gaps.sum(-1)
        context.reverse = reverse
        context.save_for_backward(student, teacher, student_lse, teacher_lse, divergence)
        context.mark_non_differentiable(teacher_lse)
        return divergence, student_lse, teacher_lse

    @staticmethod
    def backward(context: Any, grad_output: Tensor, grad_lse: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        student, teacher, student_lse, teacher_lse, divergence = context.saved_tensors
        width = min(student.shape[-1], teacher.shape[-1])
        of_student = student[:, :width] - student_lse[:, None]
        of_teacher = teacher[:, :width] - teacher_lse[:, None]
        if context.reverse:
            gradient = _weighted_gaps(of_student, of_teacher).mul_(grad_output[:, None])
            of_softmax = grad_lse - grad_output * divergence
        else:
            gradient = of_teacher.exp_().mul_(-grad_output[:, None])
            of_softmax = grad_lse + grad_output
        gradient = gradient.addcmul_(of_student.exp_(), of_softmax[:, None]).to(student.dtype)
        return pad(gradient, (0, student.shape[-1] - width)) if width < student.shape[-1] else gradient, None, None


def whole_divergence(parts: Tensor, *, reverse: bool) -> Tensor:
    """Each token's, from what `PartOfDivergence` gave for every shard, as [3, shards, tokens].

    By the chain rule, it is the divergence in the choice of a shard, plus the expected one within that shard.
    """
    within, student_lse, teacher_lse = parts
    first, second = (student_lse, teacher_lse) if reverse else (teacher_lse, student_lse)
    first = first.log_softmax(0)
    return torch.sum(first.exp() * (within + first - second.log_softmax(0)), 0)
