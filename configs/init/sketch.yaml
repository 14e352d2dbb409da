name: sketch
size: null # chosen from the data
