"""Turn tables, matrices and the rows of libsvm and libffm files into `Rows`.

`encoder.py` has the protocol that the rest of the package asks.
"""
