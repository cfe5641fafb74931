# Teach a 135M chat model what megatrain is, in a few minutes on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/demo.jsonl  # 48 short chats, model-written
train:
  batch_size: 8
  epochs: 4
optimizer:
  lr: 2e-4
  warmup_steps: 2
