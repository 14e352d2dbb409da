name: auto # svd for a small log of one sensor, and otherwise sketch
