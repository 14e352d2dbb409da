name: auto # tt where there are many sensors, and otherwise stochastic
states: null # chosen from the data
search: true # grow and merge the states before fine-tuning
