"""Three clinics fit one logistic regression by federated averaging. Their rows never leave them.

python examples/federated_averaging.py      a server and the three parties, as threads

Across organisations, each runs `train` in its own process, with a `FederatedCommunicator` that has
`cert`, `key` and `server_ca` in place of `insecure`.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shoal.federated import FederatedCommunicator, FederatedServer

ROWS = [300, 1200, 600]  # at each clinic
TRUE_WEIGHTS = np.array([2.0, -3.0, 1.0, 0.5, -1.5])
ROUNDS, LOCAL_STEPS, LEARNING_RATE = 30, 5, 0.5


def load(rank):
    """Return one clinic's features and labels. Each clinic sees a different kind of patient."""
    rng = np.random.default_rng(rank)
    features = rng.normal(rng.normal(0, 0.5, len(TRUE_WEIGHTS)), 1, (ROWS[rank], len(TRUE_WEIGHTS)))
    return features, rng.random(ROWS[rank]) < predict(TRUE_WEIGHTS, features)


def predict(weights, features):
    return 1 / (1 + np.exp(-features @ weights))


def train(party):
    features, labels = load(party.rank)
    all_rows = party.allreduce(np.array(len(labels)))
    weights = np.zeros(features.shape[1])
    for _ in range(ROUNDS):
        for _ in range(LOCAL_STEPS):
            errors = predict(weights, features) - labels
            weights -= LEARNING_RATE * errors @ features / len(labels)
        weights = party.allreduce(weights * (len(labels) / all_rows))
    right = np.sum((predict(weights, features) > 0.5) == labels)
    return weights, party.allreduce(np.array(right)) / all_rows


def take_part(rank, address):
    with FederatedCommunicator(len(ROWS), rank, address, insecure=True) as party:
        return train(party)


if __name__ == "__main__":
    with ThreadPoolExecutor(len(ROWS)) as pool, FederatedServer(len(ROWS), insecure=True) as server:
        results = list(pool.map(take_part, range(len(ROWS)), [server.address] * len(ROWS)))
    for rank, (weights, accuracy) in enumerate(results):
        digest = hashlib.sha256(weights).hexdigest()[:16]
        print(f"party {rank}: accuracy {accuracy:.1%}, weights {weights.round(2)}, sha256 {digest}")
