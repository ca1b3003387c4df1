import pandas as pd

from tests.clients.helpers import stream


def frame(n_rows, seed):
    X, y = stream(n_rows, seed)
    return pd.DataFrame(X.round(4), columns=list("abcd")).assign(label=y)


def write_stream(path, n_rows, seed):
    frame(n_rows, seed).to_csv(path, index=False)
    return path
