name: gridworld
maze: ring # or comb, or rooms
path: null # a text map of your own, in place of maze
