"""report.html: one page that says how a run stands, made from the files of its folder."""
