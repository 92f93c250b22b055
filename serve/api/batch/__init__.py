"""Batch files: requests in, one row out for each, and nothing lost or doubled on a second run."""
