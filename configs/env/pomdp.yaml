name: pomdp
path: ??? # a .pomdp file, which is only simulated: the learner never sees it
