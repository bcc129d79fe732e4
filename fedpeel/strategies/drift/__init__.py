"""Methods that limit client drift on non-IID data."""
