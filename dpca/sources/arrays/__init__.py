"""Sources that are one array of any shape, with its neighbours."""
