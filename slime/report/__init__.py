"""Builds report.html, a one-page summary of a run, from the files of its folder."""
