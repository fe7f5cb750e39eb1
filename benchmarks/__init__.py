"""`make bench`: tensorops beside its peers, as ratios within one run. It reads /proc, so it needs Linux."""
