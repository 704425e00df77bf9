"""Read and write data files: CSV, Parquet, libsvm and libffm.

`Files` (source) names the files. A parser (csv_text, parquet, sparse_text) splits them into
batches, `Reader` validates and types those, and `Scan` keeps them in memory or spools them to disk.
"""
