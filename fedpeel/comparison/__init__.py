"""Many runs on the same partitions and seeds, and one report on them."""
