"""What all optimizers share: summing repeated ids, gathering, rounding, writing."""
