"""What is settled before the first step: model, data, plan and starting weights. The commands share it."""
