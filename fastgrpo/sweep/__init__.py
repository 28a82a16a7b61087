"""`fastgrpo sweep`: grid.py reads the lists, plan.py checks the trials, and halving.py runs them."""
