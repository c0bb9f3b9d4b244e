"""Thin actors, and the cluster that they run on."""
