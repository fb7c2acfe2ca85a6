"""Delta and Iceberg tables. Their libraries read the log, and dpca's workers read the files."""
