# GRPO: reward a 135M chat model for getting sums right, in about 20 minutes on one CPU core.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: data/demo-grpo.jsonl  # 160 sums, made by a program
  eval_fraction: 0.25
objective:
  name: grpo
  rewards: [final_number]
  group_size: 8
  max_new_tokens: 16
train:
  precision: fp32  # these updates are small beside bf16's rounding of this model's weights
  batch_size: 6
optimizer:
  lr: 1e-5
output:
  dtype: fp32
