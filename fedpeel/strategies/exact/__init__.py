"""Methods that solve for a head from the clients' sums, and so equal the pooled fit."""
