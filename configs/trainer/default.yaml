max_epochs: 20 # of 20 batches each; it stops sooner on held-out episodes, and 0 skips fine-tuning
learning_rate: null # chosen to suit the model
returns_weight: 0.3
accelerator: cpu
