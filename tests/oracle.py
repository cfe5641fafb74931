"""Plain transformers and torch.optim, one example at a time. It shares no code with the product."""

from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, get_scheduler


@dataclass
class Outcome:
    losses: list
    norms: list
    rates: list
    weights: dict


def train_plainly(
    folder,
    steps,
    *,
    lr,
    eps=1e-8,
    betas=(0.9, 0.999),
    weight_decay=0.0,
    max_grad_norm=1.0,
    schedule="cosine",
    warmup_steps=0,
    device="cpu",
    autocast=False,
    before_example=None,
):
    """`steps` is a list of rows for each step."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=betas, eps=eps)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = get_scheduler(name, optimizer, num_warmup_steps=warmup_steps, num_training_steps=len(steps))
    outcome = Outcome([], [], [], {})
    for step, rows in enumerate(steps, start=1):
        labels = [row.get("labels", row["input_ids"]) for row in rows]
        trained = sum(label != -100 for row in labels for label in row[1:])
        total = 0.0
        for number, row in enumerate(rows):
            if before_example:
                before_example(model, step, number)
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = model(
                    input_ids=torch.tensor([row["input_ids"]], device=device),
                    labels=torch.tensor([labels[number]], device=device),
                    num_items_in_batch=trained,
                    use_cache=False,
                ).loss
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or float("inf"))
        outcome.losses.append(total)
        outcome.norms.append(norm.item())
        outcome.rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    outcome.weights = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
    return outcome
