# DPO: teach a 135M chat model to write numbers as digits, in a few minutes on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/demo-dpo.jsonl  # 64 pairs, model-written
  eval_fraction: 0.25
objective:
  name: dpo
train:
  batch_size: 8
  epochs: 2
optimizer:
  lr: 1e-5
output:
  dtype: fp32  # bf16 would round away much of so short a run
