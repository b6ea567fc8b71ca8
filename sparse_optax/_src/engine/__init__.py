"""Sum repeats, gather, run a rule, round, write back: for every optimizer."""
