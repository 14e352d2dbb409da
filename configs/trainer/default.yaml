max_epochs: null # of 20 batches each. null is 20; but after a search, 0 unless another key here is set
learning_rate: null # chosen to suit the model
returns_weight: 0.3
accelerator: cpu
devices: 1 # see trainer=ddp
logger: null # one of Lightning's by name, such as CSVLogger; or a _target_ with its arguments
callbacks: null # likewise, such as 'trainer.callbacks=[ModelCheckpoint,LearningRateMonitor]'
