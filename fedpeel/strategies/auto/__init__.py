"""`auto`: the exact fit and two kinds of training, of which each site keeps the best."""
