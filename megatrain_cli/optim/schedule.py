"""The learning rate of a step. The curves are those of transformers' schedulers with warm-up."""

import math

from megatrain_cli.recipe.schema import OptimizerSettings


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """Steps count from 1."""
    done = step - 1
    if done < settings.warmup_steps:
        return settings.lr * done / settings.warmup_steps
    progress = (done - settings.warmup_steps) / (total_steps - settings.warmup_steps)
    shares = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * shares[settings.schedule]
