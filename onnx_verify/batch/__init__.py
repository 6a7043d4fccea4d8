"""Many VNN-LIB queries, each in a process of its own, on one machine or a Dask cluster."""
