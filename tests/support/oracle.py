"""Plain transformers and torch.optim, one example at a time. It shares no code with the product."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, get_scheduler


@dataclass
class Outcome:
    losses: list
    norms: list
    rates: list
    weights: dict


def load_plainly(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"} | options
    options["use_kernels"] = False  # or transformers would fetch them from the hub
    try:
        return AutoModelForCausalLM.from_pretrained(folder, **options)
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        return AutoModelForImageTextToText.from_pretrained(folder, **options)


def has_balancing_loss(model):
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        output = model(input_ids=torch.tensor([[5, 6]], device=model.device), use_cache=False)
    return isinstance(getattr(output, "aux_loss", None), torch.Tensor)


def padded(rows):
    def column(values, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(own) for own in values], True, filler)

    batch = {
        "input_ids": column([row["input_ids"] for row in rows], 0),
        "labels": column([row.get("labels", row["input_ids"]) for row in rows], -100),
    }
    return batch | ({"attention_mask": column([[1] * len(row["input_ids"]) for row in rows], 0)} if rows[1:] else {})


def trained_tokens(rows):
    return sum(label != -100 for row in rows for label in row.get("labels", row["input_ids"])[1:])


def evaluate_plainly(model, rows):
    """The mean cross-entropy of the trained tokens."""
    total = 0.0
    for batch in map(padded, ([row] for row in rows)):
        with torch.no_grad():
            logits = model.eval()(input_ids=batch["input_ids"].to(model.device), use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits.cpu(), batch["labels"][0, 1:], reduction="sum").item()
    return total / trained_tokens(rows)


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
    after_step=None,
    freeze=(),
    **loading,
):
    """`steps` is a list of rows for each step."""
    model = load_plainly(folder, **loading).to(device).train()
    for name, weight in model.named_parameters(remove_duplicate=False):
        if any(fnmatchcase(name, pattern) for pattern in freeze):
            weight.requires_grad_(False)
    # A balancing loss pools over a batch, so then the whole step is one.
    as_one_batch = has_balancing_loss(model)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=betas, eps=eps)
    name = "constant_with_warmup" if schedule == "constant" else schedule
    scheduler = get_scheduler(name, optimizer, num_warmup_steps=warmup_steps, num_training_steps=len(steps))
    outcome = Outcome([], [], [], {})
    for step, rows in enumerate(steps, start=1):
        total = 0.0
        for number, batch in enumerate([rows] if as_one_batch else [[row] for row in rows]):
            if before_example:
                before_example(model, step, number)
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                loss = model(
                    **{name: values.to(device) for name, values in padded(batch).items()}, use_cache=False
                ).loss
            loss = loss * (trained_tokens(batch) / trained_tokens(rows))
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or float("inf"))
        outcome.losses.append(total)
        outcome.norms.append(norm.item())
        outcome.rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if after_step:
            after_step(model)
            model.train()
    outcome.weights = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
    return outcome


def token_log_probabilities(model, row, temperature=1.0):
    ids, labels = (torch.tensor(row[name], device=model.device) for name in ("input_ids", "labels"))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float() / temperature
    return -torch.nn.functional.cross_entropy(logits, labels[1:], reduction="none")[labels[1:] != -100]


def descend_plainly(folder, steps, loss_of, *, lr, eps, weight_decay, max_grad_norm, device="cpu"):
    """`loss_of` takes the model, an untouched copy of it and a step's data. Dropout is off."""
    model, reference = (load_plainly(folder).to(device).eval() for _ in range(2))
    reference.requires_grad_(False)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, eps=eps)
    scheduler = get_scheduler("cosine", optimizer, num_warmup_steps=0, num_training_steps=len(steps))
    outcome = Outcome([], [], [], {})
    for step in steps:
        loss = loss_of(model, reference, step)
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or float("inf")).item())
        outcome.rates.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    outcome.weights = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
    return outcome


def dpo_margins(model, reference, pairs, beta):
    def gain(row):
        return token_log_probabilities(model, row).sum() - token_log_probabilities(reference, row).sum()

    return torch.stack([beta * (gain(pair["chosen"]) - gain(pair["rejected"])) for pair in pairs])


def grpo_loss(model, reference, groups, beta, temperature):
    """Each group is a list of rows with a `reward`."""
    terms = []
    for group in groups:
        rewards = torch.tensor([row["reward"] for row in group], dtype=torch.float64)
        for row, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            own, start = (token_log_probabilities(each, row, temperature) for each in (model, reference))
            divergence = torch.exp(start - own) - (start - own) - 1
            terms.append(-advantage.item() * torch.exp(own - own.detach()) + beta * divergence)
    return torch.cat(terms).mean()


def generate_plainly(model, prompt, max_new_tokens, **options):
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids), "pad_token_id": 0} | options
    return model.eval().generate(input_ids=ids, max_new_tokens=max_new_tokens, **options)[0, len(prompt) :].tolist()
