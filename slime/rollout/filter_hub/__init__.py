"""Filters for --dynamic-sampling-filter-path."""
