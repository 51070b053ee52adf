"""Softmax regression on scikit-learn's handwritten digits.

python examples/digits.py                       one process
shoal run -n 2:4 -- python examples/digits.py   up to four, with bitwise identical results
"""

import hashlib

import numpy as np
from sklearn.datasets import load_digits

import shoal

PARTITIONS = 8
ITERATIONS = 300
LEARNING_RATE = 1.0
MOMENTUM = 0.9

pixels, labels = load_digits(return_X_y=True)
# The last column is constant, so its weights are the biases.
images = np.column_stack([pixels / 16, np.ones(len(pixels))]).astype(np.float32)
test_rows, train_rows = np.split(np.random.default_rng(0).permutation(len(images)), [360])


def load(partition):
    rows = train_rows[partition::PARTITIONS]
    return images[rows], np.eye(10, dtype=np.float32)[labels[rows]]


def gradient(state, data):
    x, targets = data
    scores = x @ state["weights"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return x.T @ (odds / odds.sum(axis=1, keepdims=True) - targets)


def step(state, total):
    velocity = MOMENTUM * state["velocity"] - LEARNING_RATE * total / len(train_rows)
    return {"weights": state["weights"] + velocity, "velocity": velocity}


zeros = np.zeros((images.shape[1], 10), np.float32)
result = shoal.iterate(
    {"weights": zeros, "velocity": zeros},
    partitions=PARTITIONS,
    load=load,
    map=gradient,
    update=step,
    iterations=ITERATIONS,
)
if result.is_leader:
    weights, velocity = result.state["weights"], result.state["velocity"]
    guesses = (images[test_rows] @ weights).argmax(axis=1)
    print(f"accuracy {np.mean(guesses == labels[test_rows]):.2%}")
    print(f"digest {hashlib.sha256(weights.tobytes() + velocity.tobytes()).hexdigest()}")
