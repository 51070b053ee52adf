"""Three parties train one XGBoost model without sharing their data: by rows, then by columns.

    pip install ".[examples,federated]" xgboost==3.2.0    # in shoal's directory
    python examples/federated_xgboost.py

Everything runs on this machine, so there is no TLS. Among organisations, one runs
`shoal federated serve` and each runs `party`; docs/training/federated.md has the steps.
"""

import hashlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import xgboost
from xgboost.core import DataSplitMode

PARTIES = 3
SETTINGS = {"objective": "binary:logistic", "max_depth": 4, "nthread": 1, "verbosity": 0}


def party(address, rank, mode, x, y, x_test):
    """Train as one party with plain XGBoost, and return the model and its predictions.

    A party sees only its own share of the data.
    """
    with xgboost.collective.CommunicatorContext(
        dmlc_communicator="federated",
        federated_server_address=address,
        federated_world_size=PARTIES,
        federated_rank=rank,
    ):
        # Making a DMatrix already talks to the others, and by columns so does predicting.
        model = xgboost.train(SETTINGS, xgboost.DMatrix(x, y, data_split_mode=mode), 30)
        return model.save_raw(), model.predict(xgboost.DMatrix(x_test, data_split_mode=mode))


def by_rows(rank, x, y, x_test):
    """Return one party's rows, as for hospitals that measure different patients."""
    return DataSplitMode.ROW, x[rank::PARTIES], y[rank::PARTIES], x_test


def by_columns(rank, x, y, x_test):
    """Return one party's columns, as for laboratories that measure the same patients.

    Only rank 0 has the labels (the diagnoses).
    """
    mine = np.array_split(np.arange(x.shape[1]), PARTIES)[rank]
    return DataSplitMode.COL, x[:, mine], y if rank == 0 else None, x_test[:, mine]


def main():
    from sklearn.datasets import load_breast_cancer
    from sklearn.model_selection import train_test_split

    from shoal.federated import FederatedServer

    x, x_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    processes = ProcessPoolExecutor(PARTIES, multiprocessing.get_context("spawn"))
    with processes, FederatedServer(PARTIES, insecure=True) as server:
        for name, share in [("rows", by_rows), ("columns", by_columns)]:
            runs = [
                processes.submit(party, server.address, rank, *share(rank, x, y, x_test))
                for rank in range(PARTIES)
            ]
            for rank, run in enumerate(runs):
                model, chances = run.result()
                accuracy = np.mean((chances > 0.5) == y_test)
                digest = hashlib.sha256(model).hexdigest()[:16]
                print(f"by {name}, rank {rank}: accuracy {accuracy:.1%}, model {digest}")


if __name__ == "__main__":
    main()
