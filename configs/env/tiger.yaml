name: tiger
noise_bits: 0 # more sensors, each a fair coin
