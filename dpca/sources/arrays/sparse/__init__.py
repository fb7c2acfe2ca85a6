"""Sparse matrices. A slab of one is read in pieces, so that only the wanted columns add up."""
