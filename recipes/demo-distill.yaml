# Distillation: bring a 135M chat model's predictions nearer to a 360M one's, in a few minutes on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/demo.jsonl  # 48 short chats, model-written
  eval_fraction: 0.25
objective:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
train:
  batch_size: 6
  epochs: 2
  eval_every: epoch
optimizer:
  lr: 1e-4
  warmup_steps: 2
