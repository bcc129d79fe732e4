"""Running a model's frozen first layers once for each sample, and skipping them from then on."""
