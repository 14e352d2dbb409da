name: gridworld
maze: rooms # or comb, or ring
path: null # a text map of your own, in place of maze
