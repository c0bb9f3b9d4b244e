"""The Ray actors of a job, their placement, and the driver's calls to them."""
