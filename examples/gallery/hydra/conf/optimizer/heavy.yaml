momentum: 0.8
