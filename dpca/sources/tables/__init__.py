"""Sources that have columns. Only this package needs Arrow, which is slow to import."""
