defaults:
  - default

max_epochs: 20
devices: 2 # processes on this machine. Under torchrun, its own numbers count instead
