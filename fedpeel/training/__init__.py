"""Local work on one client's data: the one training loop, and scoring."""
