name: point_based
seconds: null # a fixed amount of work, so that a seed always gives the same agent
