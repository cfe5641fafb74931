# DPO: teach a 135M chat model to write numbers as digits, in a few minutes on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/demo-dpo.jsonl  # 64 pairs, model-written
  eval_fraction: 0.25
objective:
  name: dpo
train:
  precision: fp32  # these updates are small beside bf16's rounding of this model's weights
  batch_size: 8
  epochs: 2
optimizer:
  lr: 5e-6
output:
  dtype: fp32
