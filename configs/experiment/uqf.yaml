# @package _global_
# The paper's bare method: Algorithm 1, the theorem, and greedy actions.
defaults:
  - override /init: svd
  - override /model: signed
  - override /planner: greedy

trainer:
  max_epochs: 0
