name: gym
id: ??? # a Gymnasium id; module:id imports the module first
options: {} # for gymnasium.make, such as +env.options.is_slippery=false
copies: 64 # stepped side by side
